// Scales a tenant's logo to the largest size at which a layout prints it.
#set page(width: auto, height: auto, margin: 0pt, fill: white)
#context {
  let size = measure(image("logo"))
  let ratio = calc.min(56mm / size.width, 18mm / size.height)
  image("logo", width: size.width * ratio, height: size.height * ratio)
}
