// The A4 layout. Columns are listed from the right, as an Arabic reader meets them.
#import "common.typ": *

#let ink = rgb("#17212b")
#let muted = rgb("#5c6773")
#let accent = rgb("#0f4c5c")
#let tint = rgb("#f1f5f6")
#let rule = 0.4pt + rgb("#d3dbdf")
#let body-width = 182mm

#show: set-up-document
#set text(size: 8.5pt, fill: ink)
#set page(
  paper: "a4",
  margin: (x: 14mm, top: 14mm, bottom: if options.footer == "" { 18mm } else { 30mm }),
  footer-descent: 4mm,
  footer: {
    set text(size: 7pt, fill: muted)
    block(width: 100%, stroke: (top: rule), inset: (top: 2mm), {
      if options.footer != "" { block(width: 100%, below: 1.5mm, align(center, options.footer)) }
      grid(
        columns: (1fr, auto, 1fr),
        align: (left, center, right),
        invoice.uuid,
        context counter(page).display("1 / 1", both: true),
        if invoice.number.len() < 60 { invoice.number },
      )
    })
  },
)

#let show-label(label, ..style) = text(size: 7pt, fill: muted, ..style, {
  show-english(label)
  h(0.7em)
  show-arabic(label, size: 1.08em)
})
#let show-field(field, ..style) = join-lines(show-label(field.label), text(..style, field.value))
#let show-badge(label, color) = box(
  stroke: 0.6pt + color,
  radius: 2pt,
  inset: (x: 5pt, y: 3pt),
  show-label(label, fill: color),
)

#let show-title() = {
  let title = join-lines(
    show-arabic(invoice.title, size: 17pt, weight: "bold", fill: accent),
    show-english(invoice.title, size: 10pt, fill: muted),
  )
  let cells = if sys.inputs.logo == "" { (none, title) } else { (title, show-logo()) }
  grid(columns: (1fr, auto), align: (left + horizon, right + horizon), ..cells)
}

#let show-header() = {
  let rows = invoice.details.map(field => show-field(field, size: 9.5pt, weight: "bold")).chunks(3)
  grid(columns: (36mm, 1fr), column-gutter: 8mm, show-qr(36mm), {
    show-title()
    block(above: 3.5mm, below: 4mm, line(length: 100%, stroke: 1.2pt + accent))
    grid(
      columns: (1fr,) * 3,
      column-gutter: 3mm,
      row-gutter: 3mm,
      ..rows.map(row => (none,) * (3 - row.len()) + row.rev()).join(),
    )
  })
  let badges = invoice.flags.map(flag => show-badge(flag, accent))
  if options.test_notice != none { badges.push(show-badge(options.test_notice, rgb("#b3261e"))) }
  if badges != () { block(above: 3mm, badges.join(h(1.5mm))) }
}

// Returns the two parts of a party's card: its names and address, and its numbers.
#let build-party-parts(label, party) = (
  block(below: 1.5mm, join-lines(
    show-label(label, weight: "bold", fill: accent),
    show-optional(party.name, size: 11pt, weight: "bold"),
    show-optional(party.alternate_name, size: 9pt),
    show-optional(party.address, size: 8pt, fill: muted),
  )),
  grid(
    columns: (1fr, 1.25fr, 1fr),
    align: (left + horizon, center, right + horizon),
    inset: (y: 0.6mm),
    ..party
      .fields
      .map(field => (
        show-english(field.label, size: 7pt, fill: muted),
        field.value,
        show-arabic(field.label, size: 7.5pt, fill: muted),
      ))
      .flatten(),
  ),
)

#let show-parties() = {
  let seller = build-party-parts(("البائع", "Seller"), invoice.seller)
  set grid(columns: (1fr, 1fr))
  if invoice.buyer == none {
    grid(fill: tint, inset: 3.5mm, align: right + bottom, ..seller.rev())
  } else {
    let buyer = build-party-parts(("المشتري", "Buyer"), invoice.buyer)
    grid(fill: tint, inset: 3.5mm, column-gutter: 4mm, buyer.join(), seller.join())
  }
}

// `columns` holds (label, width) pairs. A fixed width spares typst from measuring every cell twice.
#let show-table(columns, rows, fill: none, label-fill: muted) = grid(
  columns: columns.map(array.last).rev(),
  inset: (x: 0.45em, y: 0.55em),
  stroke: (bottom: rule),
  grid.header(..columns.rev().map(column => grid.cell(
    fill: fill,
    text(fill: label-fill, join-lines(
      show-arabic(column.first(), size: 0.94em, weight: "bold"),
      show-english(column.first(), size: 0.8em),
    )),
  ))),
  ..rows.map(array.rev).join(),
)

#let show-lines() = {
  let amount-columns = (
    ("quantity", ("الكمية", "Quantity"), 3.6),
    ("price", ("سعر الوحدة", "Unit price"), 5.2),
    ("discount", ("الخصم", "Discount"), 3.8),
    ("charge", ("الرسوم", "Charge"), 3.6),
    ("taxable", ("المبلغ الخاضع", "Taxable amount"), 6.4),
    ("rate", ("النسبة", "VAT rate"), 3.6),
    ("tax", ("الضريبة", "VAT"), 4),
    ("total", ("شامل الضريبة", "Total with VAT"), 6.2),
  ).filter(((key, ..)) => invoice.lines.any(line => line.at(key) != ""))
  let widths = amount-columns.map(((key, _, minimum)) => calc.max(minimum, estimate-width(invoice.lines, key)) + 1)
  // Very long amounts reduce the type size, so that the description keeps 45 mm.
  let size = calc.min(8pt, (body-width - 54mm) / widths.sum())
  set text(size: size)
  let build-row(line) = {
    let description = join-lines(line.name, show-optional(line.description, size: 0.9em, fill: muted))
    let is-long = (line.name + line.description).len() > 400 or line.name.contains("\n")
    (
      grid.cell(breakable: is-long, text(fill: muted, line.number)),
      description,
      ..amount-columns.map(((key, ..)) => {
        if key == "quantity" and line.unit != "" {
          join-lines(line.quantity, text(size: 0.85em, fill: muted, line.unit))
        } else { line.at(key) }
      }),
    )
  }
  show-table(
    (
      (("م", "#"), (0.6 * str(invoice.lines.len()).len() + 1.2) * size),
      (("الوصف", "Description"), 1fr),
      ..amount-columns.zip(widths).map(((column, width)) => (column.at(1), width * size)),
    ),
    invoice.lines.map(build-row),
    fill: accent,
    label-fill: white,
  )
}

#let show-prepayments() = text(size: 8pt, show-table(
  (
    (("فاتورة الدفعة المقدمة", "Prepayment invoice"), 1fr),
    (("التاريخ", "Date"), 24mm),
    (("المبلغ الخاضع", "Taxable amount"), 34mm),
    (("النسبة", "VAT rate"), 16mm),
    (("الضريبة", "VAT"), 32mm),
  ),
  invoice.prepayments.map(row => (row.number, row.date, row.taxable, row.rate, row.tax)),
  fill: tint,
))

#let show-tax-subtotals() = {
  let rows = invoice.tax_subtotals
  set text(size: calc.min(8pt, 56mm / (estimate-width(rows, "taxable") + estimate-width(rows, "tax") + 2)))
  show-table(
    (
      (("فئة الضريبة", "VAT category"), 1fr),
      (("المبلغ الخاضع", "Taxable amount"), calc.max(7.4, estimate-width(rows, "taxable") + 1) * 1em),
      (("النسبة", "Rate"), 12mm),
      (("الضريبة", "VAT"), calc.max(5, estimate-width(rows, "tax") + 1) * 1em),
    ),
    rows.map(row => (
      join-lines(show-arabic(row.category), show-english(row.category, size: 6.5pt, fill: muted)),
      row.taxable,
      row.rate,
      row.tax,
    )),
    fill: tint,
  )
}

#let show-notes() = {
  for row in invoice.tax_subtotals.filter(row => row.reason != "") {
    block(above: 3mm, show-field((label: row.category, value: row.reason), size: 7.5pt))
  }
  for note in invoice.notes { block(above: 3mm, show-field(note)) }
}

#let show-totals() = {
  let show-rows(fields) = grid(
    columns: ((estimate-width(invoice.totals + invoice.tax_in_sar, "value") + 2) * 1em, 1fr),
    inset: (x: 2.5mm, y: 1.6mm),
    stroke: (bottom: rule),
    ..fields
      .map(field => (
        field.value,
        join-lines(show-label(field.label, fill: ink), show-optional(field.note, size: 7.5pt, fill: muted)),
      ))
      .join(),
  )
  show-rows(invoice.totals)
  block(fill: accent, inset: 2.5mm, breakable: false, text(fill: white, show-payable()))
  if invoice.tax_in_sar != () { show-rows(invoice.tax_in_sar) }
}

// The totals stay on one page, unless they or the notes may need more than one.
#let show-summary() = {
  let notes = (
    ..invoice.totals.map(field => field.note),
    ..invoice.tax_subtotals.map(row => row.reason),
    ..invoice.notes.map(field => field.value),
  ).sum()
  let is-long = invoice.totals.len() > 14 or notes.len() > 800 or notes.matches("\n").len() > 10
  block(breakable: is-long, grid(columns: (1fr, 1fr), column-gutter: 4mm, show-totals(), {
    show-tax-subtotals()
    show-notes()
  }))
}

#show-header()
#v(5mm)
#show-parties()
#v(5mm)
#show-lines()
#if invoice.prepayments != () { block(above: 5mm, show-prepayments()) }
#v(5mm)
#show-summary()
