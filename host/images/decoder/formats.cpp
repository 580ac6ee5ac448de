// Reads each format with its library. A file that lacks its end is refused before its pixels take
// any memory.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include <fmt/core.h>
#include <jpeglib.h>
#include <png.h>
#include <webp/decode.h>
#include <webp/demux.h>

#include <jerror.h>

#include "decoder.hpp"

namespace backplane::decoder {
namespace {

using namespace std::string_view_literals;

[[noreturn]] void refuse_cut_off(const char *format) {
    refuse(fmt::format("the {} file is cut off; send or save the whole of it", format));
}

[[noreturn]] void refuse_damaged(const char *format, const char *cause) {
    refuse(fmt::format("the {} file is damaged or of an unusual kind ({}); save it again", format,
                       cause));
}

std::string_view text_of(const void *bytes, size_t size) {
    return {static_cast<const char *>(bytes), size};
}

// ---- JPEG ----

[[noreturn]] void on_jpeg_error(j_common_ptr jpeg) {
    char cause[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, cause);
    refuse_damaged("JPEG", cause);
}

// The library only warns where it makes up missing pixels. Its other warnings do no harm.
void on_jpeg_message(j_common_ptr jpeg, int /*level*/) {
    const int code = jpeg->err->msg_code;
    if (code == JWRN_JPEG_EOF) {
        refuse_cut_off("JPEG");
    }
    if (code == JWRN_HIT_MARKER || code == JWRN_MUST_RESYNC || code == JWRN_HUFF_BAD_CODE) {
        on_jpeg_error(jpeg);
    }
}

StoredPixels read_jpeg(std::string_view file, const OnHeader &on_header) {
    jpeg_error_mgr errors{};
    jpeg_decompress_struct jpeg{};
    jpeg.err = jpeg_std_error(&errors);
    errors.error_exit = on_jpeg_error;
    errors.emit_message = on_jpeg_message;
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char *>(file.data()), file.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg, TRUE);

    std::string_view exif;
    for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker; marker = marker->next) {
        const std::string_view data = text_of(marker->data, marker->data_length);
        exif = exif.empty() && data.starts_with("Exif") ? data : exif;
    }
    const ImageSize size{jpeg.image_width, jpeg.image_height};
    on_header(size, exif);
    if (text_of(jpeg.src->next_input_byte, jpeg.src->bytes_in_buffer).rfind("\xff\xd9") ==
        std::string_view::npos) {
        refuse_cut_off("JPEG");
    }

    const bool has_inks = jpeg.num_components == 4;
    jpeg.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    StoredPixels pixels(size, !has_inks               ? Channels::rgb
                              : jpeg.saw_Adobe_marker ? Channels::inverted_cmyk
                                                      : Channels::cmyk);
    jpeg_start_decompress(&jpeg);
    while (jpeg.output_scanline < size.height) {
        JSAMPROW row = pixels.row(jpeg.output_scanline);
        jpeg_read_scanlines(&jpeg, &row, 1);
    }
    jpeg_destroy_decompress(&jpeg);
    return pixels;
}

// ---- PNG ----

StoredPixels read_png(std::string_view file, const OnHeader &on_header) {
    png_structp png = png_create_read_struct(
        PNG_LIBPNG_VER_STRING, nullptr,
        [](png_structp, const char *cause) { refuse_damaged("PNG", cause); },
        [](png_structp, const char *) {});
    png_infop info = png_create_info_struct(png);
    if (!info) {
        throw std::bad_alloc();
    }
    png_set_read_fn(png, &file, [](png_structp reader, png_bytep out, size_t count) {
        auto &rest = *static_cast<std::string_view *>(png_get_io_ptr(reader));
        if (count > rest.size()) {
            refuse_cut_off("PNG");
        }
        std::memcpy(out, rest.data(), count);
        rest.remove_prefix(count);
    });
    png_read_info(png, info);

    png_uint_32 exif_size = 0;
    png_bytep exif = nullptr;
    png_get_eXIf_1(png, info, &exif_size, &exif);
    const ImageSize size{png_get_image_width(png, info), png_get_image_height(png, info)};
    on_header(size, text_of(exif, exif_size));
    if (file.rfind("IEND") == std::string_view::npos) {
        refuse_cut_off("PNG");
    }

    png_set_expand(png);
    png_set_scale_16(png);
    png_set_gray_to_rgb(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    StoredPixels pixels(size, png_get_channels(png, info) == 4 ? Channels::rgba : Channels::rgb);
    for (int pass = 0; pass < passes; ++pass) {
        for (size_t y = 0; y < size.height; ++y) {
            png_read_row(png, pixels.row(y), nullptr);
        }
    }
    png_destroy_read_struct(&png, &info, nullptr);
    return pixels;
}

// ---- WebP ----

// The decoder of animations takes still pictures too. Of an animation, the first frame counts.
StoredPixels read_webp(std::string_view file, const OnHeader &on_header) {
    const WebPData data{reinterpret_cast<const uint8_t *>(file.data()), file.size()};
    WebPDemuxState state{};
    const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks(
        WebPDemuxPartial(&data, &state), WebPDemuxDelete);
    if (state == WEBP_DEMUX_PARSE_ERROR) {
        refuse_damaged("WebP", "its chunks cannot be read");
    }
    if (state != WEBP_DEMUX_DONE) {
        refuse_cut_off("WebP");
    }
    WebPChunkIterator exif{};
    WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif);
    const ImageSize size{WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH),
                         WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT)};
    on_header(size, text_of(exif.chunk.bytes, exif.chunk.size));

    const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> frames(
        WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
    uint8_t *canvas = nullptr;
    int time = 0;
    if (!frames || !WebPAnimDecoderGetNext(frames.get(), &canvas, &time)) {
        refuse_damaged("WebP", "its first frame cannot be decoded");
    }
    StoredPixels pixels(size, Channels::rgba);
    std::copy_n(canvas, 4 * size.area(), pixels.row(0));
    return pixels;
}

const char *foreign_kind(std::string_view file) {
    struct Signature {
        size_t offset;
        std::string_view bytes;
        const char *kind;
    };
    constexpr Signature signatures[] = {
        {0, "GIF8", "a GIF file"},       {0, "BM", "a BMP file"},
        {0, "II*\0"sv, "a TIFF file"},   {0, "MM\0*"sv, "a TIFF file"},
        {0, "%PDF", "a PDF file"},       {0, "<", "text such as SVG or HTML"},
        {4, "ftypavif", "an AVIF file"}, {4, "ftyphei", "a HEIC file"},
        {4, "ftypmif1", "a HEIF file"},  {4, "ftyp", "a video"},
        {4, "JXL ", "a JPEG XL file"},   {0, "\xff\x0a", "a JPEG XL file"},
    };
    for (const auto &[offset, bytes, kind] : signatures) {
        if (file.substr(std::min(offset, file.size())).starts_with(bytes)) {
            return kind;
        }
    }
    return file.empty() ? "empty" : "not an image of a known format";
}

} // namespace

StoredPixels read_file(std::string_view file, const OnHeader &on_header) {
    if (file.starts_with("\xff\xd8")) {
        return read_jpeg(file, on_header);
    }
    if (file.starts_with("\x89PNG")) {
        return read_png(file, on_header);
    }
    if (file.starts_with("RIFF") && file.substr(0, 12).ends_with("WEBP")) {
        return read_webp(file, on_header);
    }
    refuse(fmt::format("it is {}; use PNG, JPEG or WebP", foreign_kind(file)));
}

} // namespace backplane::decoder
