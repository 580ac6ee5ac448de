// A value that is made at its first use.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

namespace backplane {

// Any thread may use it. If making the value throws, as when memory is short, the next use tries
// again.
template <class T>
class Lazy {
public:
    explicit Lazy(std::function<T()> make) : make_(std::move(make)) {}

    const T &get() const {
        const std::lock_guard lock(mutex_);
        return value_ ? *value_ : value_.emplace(make_());
    }

private:
    std::function<T()> make_;
    mutable std::mutex mutex_;
    mutable std::optional<T> value_;
};

} // namespace backplane
