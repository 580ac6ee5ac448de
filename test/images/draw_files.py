#!/usr/bin/env python3
"""Writes one picture in many forms to files/, and files/scaled.ppm with Pillow's scalings.

The picture is 24 x 16 pixels in six flat squares. Needs the package pillow.
"""

from pathlib import Path

from PIL import Image

FILES = Path(__file__).parent / "files"
SQUARES = [(255, 0, 0), (0, 200, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0), (200, 160, 40)]
GREYS = [0, 51, 102, 153, 204, 255]

# Exif's orientations, each with what turns an upright picture into the stored one.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def squares(mode: str, values: list) -> Image.Image:
    small = Image.new(mode, (3, 2))
    small.putdata(values)
    return small.resize((24, 16), Image.Resampling.NEAREST)


def orientation(code: int) -> Image.Exif:
    exif = Image.Exif()
    exif[0x112] = code
    return exif


def main() -> None:
    plain = squares("RGB", SQUARES)
    fine = {"quality": 95, "subsampling": 0, "optimize": True}
    plain.save(FILES / "squares.png")
    plain.quantize(6).save(FILES / "squares-palette.png")
    plain.save(FILES / "squares.jpg", **fine)
    plain.save(FILES / "squares-progressive.jpg", progressive=True, **fine)
    plain.convert("CMYK").save(FILES / "squares-cmyk.jpg", **fine)
    plain.save(FILES / "squares.webp", lossless=True)
    frames = {"save_all": True, "append_images": [plain.rotate(180)]}
    plain.save(FILES / "squares-animated.webp", lossless=True, **frames)

    # The white square is transparent black in these.
    clear = squares("RGBA", [(0, 0, 0, 0) if min(rgb) == 255 else (*rgb, 255) for rgb in SQUARES])
    clear.save(FILES / "squares-alpha.png")
    clear.quantize(6).save(FILES / "squares-palette-alpha.png")
    clear.save(FILES / "squares-alpha.webp", lossless=True)

    for code, turn in TURNS.items():
        plain.transpose(turn).save(FILES / f"squares-turned-{code}.png", exif=orientation(code))
    sideways = plain.transpose(TURNS[6])
    sideways.save(FILES / "squares-turned.jpg", exif=orientation(6), **fine)
    sideways.save(FILES / "squares-turned.webp", exif=orientation(6), lossless=True)

    squares("L", GREYS).save(FILES / "greys.png")
    squares("L", GREYS).save(FILES / "greys.jpg", **fine)
    squares("I;16", [grey * 257 for grey in GREYS]).save(FILES / "greys-16.png")
    squares("LA", [(0, 255 - grey) for grey in GREYS]).save(FILES / "greys-alpha.png")

    # The width shrinks and the height grows, by each filter in the order of its number.
    strip = Image.new("RGB", (7, 3 * 60))
    for number in (1, 2, 3):
        strip.paste(Image.open(FILES / "wide.png").resize((7, 60), number), (0, 60 * (number - 1)))
    strip.save(FILES / "scaled.ppm")


if __name__ == "__main__":
    main()
