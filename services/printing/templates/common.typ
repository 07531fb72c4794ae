// What both layouts share. Paragraphs run left to right: each value carries its own direction.
#let invoice = json(bytes(sys.inputs.invoice))
#let options = json(bytes(sys.inputs.options))

#let fallback-fonts = ("DejaVu Sans Mono", "New Computer Modern Math")

#let set-up-document(body) = {
  set document(title: invoice.title.last() + " " + invoice.number, author: invoice.seller.name)
  set text(
    font: ("Noto Sans", "Noto Sans Arabic", ..fallback-fonts),
    fallback: false,
    top-edge: 0.85em,
    bottom-edge: -0.3em,
    overhang: false,
    ligatures: false,
  )
  set par(leading: 0.3em, spacing: 0pt)
  set block(spacing: 0pt)
  set align(right)
  if options.attachment_name != none {
    pdf.attach(
      options.attachment_name,
      bytes(sys.inputs.xml),
      relationship: "alternative",
      mime-type: "application/xml",
      description: "The legal invoice",
    )
  }
  body
}

#let show-arabic(label, ..style) = text(font: "Noto Sans Arabic", ..style, label.first())
#let show-english(label, ..style) = text(..style, label.last())
#let join-lines(..parts) = parts.pos().filter(part => part != none).join(linebreak())
#let show-optional(value, ..style) = if value != "" { text(..style, value) }

// Returns the width in em of a column of amounts: digits have one width, and separators half of it.
#let estimate-width(rows, key) = 0.5 * calc.max(..rows.map(row => row.at(key).len())) + 0.7

#let show-qr(width) = if sys.inputs.qr != "" { image(bytes(sys.inputs.qr), format: "svg", width: width) }
#let show-logo() = if sys.inputs.logo != "" { image(bytes(sys.inputs.logo), format: "svg") }
#let show-payable() = grid(
  columns: (auto, 1fr),
  column-gutter: 2mm,
  align: right + horizon,
  text(size: 12pt, weight: "bold", [#text(size: 8pt, invoice.currency)~#invoice.payable.value]),
  join-lines(
    show-arabic(invoice.payable.label, size: 9.5pt, weight: "bold"),
    show-english(invoice.payable.label, size: 7.5pt),
  ),
)
