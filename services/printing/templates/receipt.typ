// The 80 mm layout, in black only, for a thermal printer with 72 mm of printable width.
#import "common.typ": *

#let margin = 4mm
#let body-width = 72mm
// PDF/A allows no page over 5,080 mm.
#let max-page-height = 3000mm

#show: set-up-document
#set text(size: 8pt)

#let show-rule(stroke: 0.5pt) = block(above: 2mm, below: 2mm, line(length: 100%, stroke: stroke))
#let show-centered(body) = block(width: 100%, below: 1.5mm, align(center, body))
#let show-label(label) = [#show-english(label, size: 6.5pt)#h(0.6em)#show-arabic(label, size: 7.5pt)]
#let show-row(label, value) = block(inset: (y: 0.5mm), width: 100%, if value.len() > 24 {
  join-lines(label, value)
} else {
  grid(columns: (auto, 1fr), column-gutter: 2mm, value, label)
})
#let show-fields(fields) = for field in fields {
  show-row(join-lines(show-label(field.label), show-optional(field.note, size: 7pt)), field.value)
}
#let show-names(party, size) = join-lines(
  show-optional(party.name, size: size, weight: "bold"),
  show-optional(party.alternate_name),
  show-optional(party.address, size: 7pt),
)

// Prints each of `rows` as a full-width heading over its amounts. `columns` holds (key, label) pairs.
#let show-table(columns, rows, show-heading) = {
  let widths = columns.map(((key, _)) => calc.max(3.4, estimate-width(rows, key)) + 0.3).rev()
  set text(size: calc.min(7.5pt, body-width / widths.sum()))
  set grid(columns: widths.map(width => width * 1fr), align: (left, ..(right,) * (columns.len() - 1)))
  show-rule()
  grid(..columns.rev().map(((_, label)) => join-lines(show-arabic(label, size: 0.9em), show-english(label, size: 0.8em))))
  show-rule()
  for row in rows {
    block(above: 2mm, below: 0.8mm, sticky: true, width: 100%, show-heading(row))
    grid(..columns.rev().map(((key, _)) => row.at(key)))
  }
}

#let tax-columns = (("taxable", ("الخاضع", "Taxable")), ("rate", ("النسبة", "Rate")), ("tax", ("الضريبة", "VAT")))

#let show-lines() = show-table(
  (("quantity", ("الكمية", "Qty")), ("price", ("السعر", "Price")), ..tax-columns, ("total", ("الإجمالي", "Total"))),
  invoice.lines,
  line => join-lines(
    text(size: 8pt, weight: "bold", line.name),
    show-optional(line.description, size: 7pt),
    if line.unit != "" [#line.unit#h(0.6em)#show-label(("الوحدة", "Unit"))],
    if line.discount != "" [#line.discount#h(0.6em)#show-label(("خصم", "Discount"))],
    if line.charge != "" [#line.charge#h(0.6em)#show-label(("رسوم", "Charge"))],
  ),
)

#let show-prepayments() = show-table(
  (("date", ("التاريخ", "Date")), ..tax-columns),
  invoice.prepayments,
  row => join-lines(show-label(("فاتورة الدفعة المقدمة", "Prepayment invoice")), row.number),
)

#let show-tax-subtotals() = show-table(
  tax-columns,
  invoice.tax_subtotals,
  row => join-lines(show-label(row.category), show-optional(row.reason, size: 7pt)),
)

#let body = {
  show-centered(show-logo())
  show-centered(show-names(invoice.seller, 11pt))
  show-fields(invoice.seller.fields)
  show-rule(stroke: 1pt)
  show-centered(join-lines(
    show-arabic(invoice.title, size: 12pt, weight: "bold"),
    show-english(invoice.title, size: 9pt),
  ))
  for label in (..invoice.flags, options.test_notice).filter(label => label != none) {
    show-centered(text(weight: "bold", join-lines(show-arabic(label), show-english(label, size: 7pt))))
  }
  show-fields(invoice.details)
  if invoice.buyer != none {
    show-rule()
    block(join-lines(show-label(("المشتري", "Buyer")), show-names(invoice.buyer, 8.5pt)))
    show-fields(invoice.buyer.fields)
  }
  show-lines()
  if invoice.prepayments != () { show-prepayments() }
  show-rule()
  show-fields(invoice.totals)
  block(above: 1.5mm, below: 1.5mm, stroke: (y: 1pt), inset: (y: 2mm), show-payable())
  show-fields(invoice.tax_in_sar)
  // With only the standard rate, the totals say the same.
  if invoice.tax_subtotals.len() > 1 or invoice.tax_subtotals.any(row => row.reason != "") { show-tax-subtotals() }
  show-fields(invoice.notes)
  v(4mm)
  // At 203 dpi, a module of the densest code is then four dots wide.
  show-centered(show-qr(50mm))
  v(3mm)
  show-centered(join-lines(show-optional(options.footer, size: 7.5pt), show-optional(invoice.uuid, size: 6.5pt)))
}

#context {
  let height = measure(body, width: body-width).height + 2 * margin + 2mm
  set page(width: 80mm, height: calc.min(height, max-page-height), margin: margin)
  body
}
