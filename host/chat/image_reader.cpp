#include "image_reader.hpp"

#include <algorithm>
#include <atomic>

#include <fmt/core.h>

#include "image_file.hpp"
#include "lazy.hpp"
#include "token_limit.hpp"
#include "towers/tower.hpp"

namespace backplane {
namespace {

// Files are told apart by their bytes, so no two can ever share a digest.
constexpr size_t max_known_bytes = size_t{256} << 20;
constexpr size_t max_known_files = 4096;

// A small file can have many pixels. Beyond this, a waiting request keeps only its files.
constexpr size_t max_held_pixel_bytes = size_t{512} << 20;
std::atomic<size_t> held_pixel_bytes = 0;

// Counts the tiles among the held pixels for as long as the result lives.
std::shared_ptr<void> count_as_held(const std::vector<Pixels> &tiles) {
    size_t bytes = 0;
    for (const Pixels &tile : tiles) {
        bytes += tile.rgb.size();
    }
    held_pixel_bytes += bytes;
    return {nullptr, [bytes](void *) { held_pixel_bytes -= bytes; }};
}

std::vector<ImageSize> tile_sizes(const ImageLayout &layout) {
    const ImageSize whole = layout.scalings.back();
    const uint32_t side = layout.tile_side;
    return side == 0 ? std::vector{whole}
                     : std::vector(whole.area() / side / side + 1, ImageSize{side, side});
}

// The decoder has done the first scaling.
std::vector<Pixels> cut_into_tiles(Pixels whole, const ImageLayout &layout, Filter filter) {
    for (const ImageSize size : std::span(layout.scalings).subspan(1)) {
        whole = scaled(whole, size, filter);
    }
    const uint32_t side = layout.tile_side;
    std::vector<Pixels> tiles;
    for (uint32_t top = 0; side != 0 && top < whole.size.height; top += side) {
        for (uint32_t left = 0; left < whole.size.width; left += side) {
            tiles.push_back(cropped(whole, left, top, {side, side}));
        }
    }
    tiles.push_back(side != 0 ? scaled(whole, {side, side}, filter) : std::move(whole));
    return tiles;
}

} // namespace

ImageReader::ImageReader(const Model &model, const Tokenizer &tokenizer)
    : tower_(std::make_shared<const Tower>(describe_tower(model.tower))) {
    marker_ = tokenizer.find(tower_->marker).value();
    filler_ = tokenizer.find(tower_->filler).value();
}

const std::string &ImageReader::placeholder() const {
    return tower_->placeholder;
}

const std::string &ImageReader::marker() const {
    return tower_->marker;
}

std::optional<ImageReader::Known> ImageReader::recall(const std::string &file,
                                                      const std::string &scope) const {
    const auto found = std::ranges::find_if(
        known_, [&](const Known &known) { return known.scope == scope && *known.file == file; });
    if (found == known_.end()) {
        return std::nullopt;
    }
    known_.splice(known_.begin(), known_, found);
    return *found;
}

// Another thread may have decoded the same file meanwhile.
ImageReader::Known ImageReader::remember(Known image) const {
    const std::lock_guard lock(mutex_);
    if (std::optional<Known> known = recall(*image.file, image.scope)) {
        return *std::move(known);
    }
    image.number = next_number_++;
    known_.push_front(image);
    known_bytes_ += image.file->size();
    while (known_bytes_ > max_known_bytes || known_.size() > max_known_files) {
        known_bytes_ -= known_.back().file->size();
        known_.pop_back();
    }
    return image;
}

std::string ImageReader::read(const ChatImage &image, const std::string &scope, size_t context,
                              PromptTiles &tiles) const {
    size_t earlier_tokens = 0;
    for (const ImageTile &tile : tiles.tiles) {
        earlier_tokens += tile.tokens.area();
    }
    const uint32_t unit = tower_->token_side();
    const auto lay_out = [tower = tower_, unit, earlier_tokens, context](ImageSize size) {
        ImageLayout layout = tower->lay_out(size);
        size_t tokens = earlier_tokens;
        for (const ImageSize tile : tile_sizes(layout)) {
            tokens += tile.area() / unit / unit;
        }
        check_fits(tokens, context);
        return layout;
    };

    struct Decoded {
        ImageSize size;
        std::vector<Pixels> tiles;
        std::shared_ptr<void> held;
    };
    const auto decode = [=, filter = tower_->filter] {
        ImageSize size;
        try {
            Pixels first = decode_image(*image.file, filter, [&](ImageSize own) {
                return lay_out(size = own).scalings.front();
            });
            Decoded result{size, cut_into_tiles(std::move(first), lay_out(size), filter)};
            result.held = count_as_held(result.tiles);
            return result;
        } catch (const PromptTooLong &) {
            throw;
        } catch (const std::invalid_argument &error) {
            throw ImageError(image, error.what());
        }
    };
    auto decoded = std::make_shared<const Lazy<Decoded>>(decode);

    std::optional<Known> known = [&] {
        const std::lock_guard lock(mutex_);
        return recall(*image.file, scope);
    }();
    if (!known) {
        known = remember({scope, image.file, decoded->get().size});
        if (held_pixel_bytes > max_held_pixel_bytes) { // It is decoded again when its turn comes.
            decoded = std::make_shared<const Lazy<Decoded>>(decode);
        }
    }
    const ImageLayout layout = lay_out(known->size);
    const std::vector<ImageSize> sizes = tile_sizes(layout);
    for (size_t index = 0; index < sizes.size(); ++index) {
        tiles.tiles.push_back(
            {.digest = fmt::format("{}.{}", known->number, index),
             .tokens = {sizes[index].width / unit, sizes[index].height / unit},
             .pixels = [=]() -> const Pixels & { return decoded->get().tiles[index]; }});
    }
    tiles.filler = filler_;
    return layout.text;
}

std::vector<int32_t> ImageReader::with_runs(std::span<const int32_t> tokens,
                                            const PromptTiles &tiles) const {
    if (static_cast<size_t>(std::ranges::count(tokens, marker_)) != tiles.tiles.size() ||
        (filler_ != marker_ && std::ranges::count(tokens, filler_) != 0)) {
        throw std::invalid_argument("the chat template writes the tokens of images in places of "
                                    "its own; give another with --chat-template-file");
    }
    std::vector<int32_t> result;
    for (auto tile = tiles.tiles.begin(); const int32_t token : tokens) {
        if (token != marker_ || tower_->marker_opens_tile) {
            result.push_back(token);
        }
        if (token == marker_) {
            result.insert(result.end(), tile++->tokens.area(), filler_);
        }
    }
    return result;
}

} // namespace backplane
