#include "image_file.hpp"
#include "seeded_cases.hpp"

namespace backplane::test {
namespace {

Pixels decoded(const std::string &file) {
    return decode_image(file, Filter::bicubic, std::identity());
}

// `colors` has those of the six squares that draw_files.py draws.
void check_squares(const std::string &name, const std::vector<int> &colors) {
    INFO(name);
    const Pixels pixels = decoded(*picture(name).file);
    REQUIRE(pixels.size == ImageSize{24, 16});
    int worst = 0;
    for (size_t index = 0; index < pixels.rgb.size(); ++index) {
        const size_t square = index / 3 / 24 / 8 * 3 + index / 3 % 24 / 8;
        worst = std::max(worst, std::abs(pixels.rgb[index] - colors[3 * square + index % 3]));
    }
    CHECK(worst <= (name.ends_with(".jpg") ? 2 : 0));
}

uint32_t crc_of(std::string_view bytes) {
    uint32_t crc = UINT32_MAX;
    for (const unsigned char byte : bytes) {
        crc ^= byte;
        for (int bit = 0; bit < 8; ++bit) {
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
        }
    }
    return ~crc;
}

void put_big_endian(std::string &file, size_t offset, size_t length, uint32_t number) {
    for (; length != 0; number >>= 8) {
        file[offset + --length] = static_cast<char>(number);
    }
}

} // namespace

TEST_CASE("every form of a file gives the picture that a person sees") {
    const std::vector<int> colors = {255, 0,   0,   0, 200, 0, 0,   0,   255,
                                     255, 255, 255, 0, 0,   0, 200, 160, 40};
    for (const char *form :
         {".png", "-palette.png", "-alpha.png", "-palette-alpha.png", ".jpg", "-progressive.jpg",
          "-cmyk.jpg", "-turned.jpg", ".webp", "-alpha.webp", "-animated.webp", "-turned.webp"}) {
        check_squares(fmt::format("squares{}", form), colors);
    }
    for (int orientation = 2; orientation <= 8; ++orientation) {
        check_squares(fmt::format("squares-turned-{}.png", orientation), colors);
    }
    std::vector<int> greys;
    for (int grey = 0; grey <= 255; grey += 51) {
        greys.insert(greys.end(), 3, grey);
    }
    for (const char *name : {"greys.png", "greys.jpg", "greys-16.png", "greys-alpha.png"}) {
        check_squares(name, greys);
    }
}

TEST_CASE("bytes after a file's end do no harm, however many") {
    for (const char *name : {"squares.png", "squares.jpg", "squares.webp"}) {
        const std::string file = *picture(name).file;
        const std::string more(5 * image_piece_bytes, '\1');
        CHECK(decoded(file + more).rgb == decoded(file).rgb);
    }
}

TEST_CASE("scaling gives Pillow's pixels") {
    const std::string strip = *picture("scaled.ppm").file;
    constexpr ImageSize size{7, 60};
    std::vector<uint8_t> all;
    for (const Filter filter : {Filter::lanczos, Filter::bilinear, Filter::bicubic}) {
        const Pixels pixels =
            decode_image(*picture("wide.png").file, filter, [&](ImageSize) { return size; });
        all.insert(all.end(), pixels.rgb.begin(), pixels.rgb.end());
    }
    CHECK(all == std::vector<uint8_t>(strip.end() - std::ssize(all), strip.end()));
}

TEST_CASE("a file that is cut off, damaged, foreign or too large is refused with its cause") {
    for (const char *name :
         {"wide.png", "squares.jpg", "squares-progressive.jpg", "squares.webp"}) {
        const std::string file = *picture(name).file;
        for (const size_t length : {size_t{24}, file.size() / 2, file.size() - 14}) {
            INFO(name << " cut to " << length);
            CHECK_THROWS_WITH(decoded(file.substr(0, length)), has_text("is cut off"));
        }
    }
    std::string png = *picture("wide.png").file;
    png[png.size() / 2] ^= 0x55;
    CHECK_THROWS_WITH(decoded(png), has_text("PNG file is damaged"));

    CHECK_THROWS_WITH(decoded("GIF89a"), has_text("it is a GIF file; use PNG, JPEG or WebP"));
    CHECK_THROWS_WITH(decoded("words"), has_text("not an image"));
    CHECK_THROWS_WITH(decoded(""), has_text("it is empty"));
    CHECK_THROWS_WITH(decoded(std::string(max_image_bytes + 1, 0)), has_text("limit is 64 MiB"));

    put_big_endian(png, 16, 4, 50000);
    put_big_endian(png, 20, 4, 50000);
    put_big_endian(png, 29, 4, crc_of(png.substr(12, 17)));
    std::string jpeg = *picture("squares.jpg").file;
    put_big_endian(jpeg, jpeg.find("\xff\xc0") + 5, 4, 50000U << 16 | 50000U);
    for (const std::string &huge : {png, jpeg}) {
        CHECK_THROWS_WITH(decoded(huge), has_text("50000 x 50000 pixels, and the limit"));
    }
}

} // namespace backplane::test
