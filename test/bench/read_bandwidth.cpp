// read-bandwidth THREADS prints how many GB a second that many threads read from memory: the limit
// of decoding, which reads every weight once for each token.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include <fmt/core.h>

namespace {

constexpr size_t buffer_bytes = size_t{2} << 30; // well beyond any cache
constexpr size_t line_bytes = 64;
constexpr int passes = 7;

// One stream does not keep enough of a core's misses in flight.
constexpr size_t streams = 4;

template <typename Vector>
[[gnu::always_inline]] inline uint64_t read_as(const std::byte *bytes, size_t stream_bytes) {
    Vector sum = {};
    for (size_t at = 0; at < stream_bytes; at += sizeof sum) {
#pragma GCC unroll 4
        for (size_t stream = 0; stream < streams; ++stream) {
            Vector loaded;
            std::memcpy(&loaded, bytes + stream * stream_bytes + at, sizeof loaded);
            sum ^= loaded;
        }
    }
    uint64_t total = 0;
    for (size_t lane = 0; lane < sizeof sum / sizeof total; ++lane) {
        total ^= sum[lane];
    }
    return total;
}

using Vector128 [[gnu::vector_size(16)]] = uint64_t;

#ifdef __x86_64__
using Vector256 [[gnu::vector_size(32)]] = uint64_t;
using Vector512 [[gnu::vector_size(64)]] = uint64_t;

[[gnu::target("avx2")]] uint64_t read_256(const std::byte *bytes, size_t stream_bytes) {
    return read_as<Vector256>(bytes, stream_bytes);
}

[[gnu::target("avx512f")]] uint64_t read_512(const std::byte *bytes, size_t stream_bytes) {
    return read_as<Vector512>(bytes, stream_bytes);
}
#endif

uint64_t read_widest(const std::byte *bytes, size_t stream_bytes) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) {
        return read_512(bytes, stream_bytes);
    }
    if (__builtin_cpu_supports("avx2")) {
        return read_256(bytes, stream_bytes);
    }
#endif
    return read_as<Vector128>(bytes, stream_bytes);
}

template <typename Work>
double seconds_on_threads(size_t thread_count, Work work) {
    const auto start = std::chrono::steady_clock::now();
    {
        std::vector<std::jthread> threads(thread_count);
        for (size_t i = 0; i < thread_count; ++i) {
            threads[i] = std::jthread(work, i);
        }
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

} // namespace

int main(int argc, char **argv) {
    const int thread_count = argc == 2 ? std::atoi(argv[1]) : 0;
    if (thread_count < 1) {
        fmt::print(stderr, "Usage: read-bandwidth THREADS\n");
        return 2;
    }
    void *memory =
        mmap(nullptr, buffer_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        fmt::print(stderr, "read-bandwidth: cannot get {} MiB of memory\n", buffer_bytes >> 20);
        return 1;
    }
    madvise(memory, buffer_bytes, MADV_HUGEPAGE);

    // An odd count of lines keeps the streams out of each other's cache sets.
    const size_t stream_lines = (buffer_bytes / thread_count / streams / line_bytes - 1) | 1;
    const size_t stream_bytes = stream_lines * line_bytes;
    const size_t share_bytes = streams * stream_bytes;
    const auto share = [&](size_t i) { return static_cast<std::byte *>(memory) + i * share_bytes; };

    // Pages that were never written are all one page of zeros.
    seconds_on_threads(thread_count, [&](size_t i) { std::memset(share(i), 1, share_bytes); });

    std::atomic<uint64_t> sink = 0; // keeps the loads from being optimised away
    double best = 0;
    for (int pass = 0; pass < passes; ++pass) {
        const double seconds = seconds_on_threads(
            thread_count, [&](size_t i) { sink ^= read_widest(share(i), stream_bytes); });
        best = std::max(best, static_cast<double>(thread_count * share_bytes) / seconds);
    }
    fmt::print("{:.2f}\n", best / 1e9);
}
