"""A caller's 8-bit or 16-bit pixels to a gray frame, in one pass over the image.

`runtime.images.conversion.convert_frame` is the reference. The result is within one gray level of it.
"""
