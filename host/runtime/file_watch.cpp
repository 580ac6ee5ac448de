#include "file_watch.hpp"

#include <algorithm>

namespace backplane {

WeightSource FileWatch::follow(WeightSource source, uint64_t size) {
    if (const InputFile *file = InputFile::mapped_at(source.mapping)) {
        const auto bytes_read = std::make_shared<std::atomic<uint64_t>>(0);
        followed_.push_back({file, size, bytes_read});
        source.read = [read = std::move(source.read),
                       bytes_read](uint64_t offset, std::span<std::byte> destination) {
            read(offset, destination);
            *bytes_read += destination.size();
        };
    }
    return source;
}

void FileWatch::finish_loading() {
    for (const Followed &weight : followed_) {
        if (const auto bytes_read = weight.bytes_read.lock();
            bytes_read && *bytes_read < weight.size &&
            std::ranges::count(files_in_use_, weight.file) == 0) {
            files_in_use_.push_back(weight.file);
        }
    }
    followed_ = {};
    check();
}

void FileWatch::check() const {
    for (const InputFile *file : files_in_use_) {
        file->check_unchanged();
    }
}

} // namespace backplane
