"""Photos that image libraries read in different ways unless they are told how."""

import numpy as np
from PIL import ExifTags, Image, ImageCms

from nms_onnx.cli.demo.scenes import make_scene

AWKWARD = ("profile.png", "profile.jpg", "turned.jpg", "transparent.png", "grey.png")


def save_awkward_photos(folder):
    image = make_scene(5, zoom=2).image.crop((0, 0, 640, 571))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    image.save(folder / "profile.png", icc_profile=red_for_blue)
    image.save(folder / "profile.jpg", icc_profile=red_for_blue, quality=95)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.jpg", exif=exif, quality=95)
    pixels = np.array(image.convert("RGBA"))
    pixels[:, 520:, 3] = 0
    Image.fromarray(pixels).save(folder / "transparent.png")
    image.convert("L").save(folder / "grey.png")
