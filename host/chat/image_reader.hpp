// Turns the images of messages into text for the prompt and tiles for the tower.
#pragma once

#include <list>
#include <mutex>

#include "messages.hpp"
#include "pixels.hpp"
#include "tokenizer.hpp"

namespace backplane {

struct Model;
struct Tower;

constexpr size_t max_prompt_images = 100;

// The tiles of a prompt, in their order. Its tokens have a run of `filler` for each.
struct PromptTiles {
    std::vector<ImageTile> tiles;
    int32_t filler = 0;
};

// It remembers recent files, so one that comes again is not decoded, and has the digests under
// which the caches know it. Any thread may use it.
class ImageReader {
public:
    // The model must have a tower, from attach_tower.
    ImageReader(const Model &model, const Tokenizer &tokenizer);

    // A template writes the placeholder for an image, and that holds the marker once.
    const std::string &placeholder() const;
    const std::string &marker() const;

    // Adds the image's tiles to `tiles`, and returns the text that takes the marker's place. Throws
    // std::invalid_argument for a file that cannot be used, and PromptTooLong, before it decodes
    // any pixel, if the tiles outgrow the context.
    std::string read(const ChatImage &image, const std::string &scope, size_t context,
                     PromptTiles &tiles) const;

    // Gives each tile its run of tokens, at its marker.
    std::vector<int32_t> with_runs(std::span<const int32_t> tokens, const PromptTiles &tiles) const;

private:
    struct Known {
        std::string scope;
        std::shared_ptr<const std::string> file;
        ImageSize size;
        uint64_t number = 0;
    };

    std::optional<Known> recall(const std::string &file, const std::string &scope) const;
    Known remember(Known image) const;

    std::shared_ptr<const Tower> tower_;
    int32_t marker_ = 0;
    int32_t filler_ = 0;

    mutable std::mutex mutex_;       // guards what follows
    mutable std::list<Known> known_; // the most recently used first
    mutable size_t known_bytes_ = 0;
    mutable uint64_t next_number_ = 0;
};

} // namespace backplane
