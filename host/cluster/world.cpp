#include "world.hpp"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include <fmt/core.h>
#include <mpi.h>

namespace backplane::cluster {
namespace {

enum Tag { words_tag, numbers_tag };

// A wait is so lengthened by less than 1%.
template <class Test>
void wait_until(Test is_done) {
    using namespace std::chrono_literals;
    using Clock = std::chrono::steady_clock;
    const Clock::time_point start = Clock::now();
    while (!is_done()) {
        const Clock::duration nap = std::min<Clock::duration>((Clock::now() - start) / 128, 5ms);
        if (nap < 50us) { // less than a sleep can be
            std::this_thread::yield();
        } else {
            std::this_thread::sleep_for(nap);
        }
    }
}

void wait_for(MPI_Request &request) {
    wait_until([&] {
        int is_done = 0;
        MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
        return is_done != 0;
    });
}

int count_of(const auto &elements) {
    if (elements.size() > INT32_MAX) {
        throw std::length_error("a step is too large for one message; use a smaller -b");
    }
    return static_cast<int>(elements.size());
}

} // namespace

struct Receipt::Request {
    MPI_Request handle = MPI_REQUEST_NULL;
};

Receipt::Receipt(int from, std::span<float> destination) : request_(std::make_unique<Request>()) {
    MPI_Irecv(destination.data(), count_of(destination), MPI_FLOAT, from, numbers_tag,
              MPI_COMM_WORLD, &request_->handle);
}

Receipt::Receipt(Receipt &&) noexcept = default;

Receipt::~Receipt() {
    if (request_ && request_->handle != MPI_REQUEST_NULL) {
        MPI_Cancel(&request_->handle);
        wait();
    }
}

void Receipt::wait() {
    wait_for(request_->handle);
}

World::World() {
    int threading = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading);
    if (threading < MPI_THREAD_MULTIPLE) {
        throw std::runtime_error(
            "this MPI was built without MPI_THREAD_MULTIPLE; use one that has it");
    }
    int size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    hosts_.resize(size);

    char own[MPI_MAX_PROCESSOR_NAME];
    int length = 0;
    MPI_Get_processor_name(own, &length);
    hosts_ = Json(exchange(std::string(own, length))).get<std::vector<std::string>>();
}

void World::finish() {
    MPI_Finalize();
}

void World::abort() const {
    MPI_Abort(MPI_COMM_WORLD, 1);
    std::_Exit(1);
}

std::string World::name(int rank) const {
    return fmt::format("rank {} on {}", rank, host(rank));
}

// CBOR, since it carries paths and messages that are not UTF-8.
std::vector<Json> World::exchange(const Json &own) const {
    const std::vector<uint8_t> bytes = Json::to_cbor(own);
    const int own_size = count_of(bytes);
    std::vector<int> sizes(size());
    MPI_Request request;
    MPI_Iallgather(&own_size, 1, MPI_INT, sizes.data(), 1, MPI_INT, MPI_COMM_WORLD, &request);
    wait_for(request);

    std::vector<int> starts(size());
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
    std::vector<uint8_t> all(starts.back() + sizes.back());
    MPI_Allgatherv(bytes.data(), own_size, MPI_BYTE, all.data(), sizes.data(), starts.data(),
                   MPI_BYTE, MPI_COMM_WORLD);

    std::vector<Json> values;
    for (int other = 0; other < size(); ++other) {
        const auto first = all.begin() + starts[other];
        values.push_back(Json::from_cbor(first, first + sizes[other]));
    }
    return values;
}

Json World::broadcast(const Json &value) const {
    return exchange(rank_ == 0 ? value : Json()).front();
}

std::pair<Claims, size_t> World::among_neighbours(const std::vector<std::string> &own) const {
    const std::vector<Json> all = exchange(own);
    Claims claims;
    for (int other = 0; other < size(); ++other) {
        if (host(other) == host(rank_)) {
            claims.push_back(all[other].get<std::vector<std::string>>());
        }
    }
    return {claims, std::count(hosts_.begin(), hosts_.begin() + rank_, host(rank_))};
}

std::vector<Json> World::agree(const std::function<Json()> &work) const {
    Json own;
    try {
        own["value"] = work();
    } catch (const std::bad_alloc &) {
        own = {{"error", "out of memory; try a smaller context, or give it less with -ts"}};
    } catch (const std::exception &error) {
        own = {{"error", error.what()}};
    }
    std::vector<Json> values;
    for (const Json &answer : exchange(own)) {
        if (answer.contains("error")) {
            throw JobFailure(
                fmt::format("{}: {}", name(count_of(values)), answer["error"].get<std::string>()));
        }
        values.push_back(answer["value"]);
    }
    return values;
}

void World::require_same(const std::function<Json()> &value, const std::string &complaint) const {
    const std::vector<Json> values = agree(value);
    agree(
        [&] { return values[rank_] == values[0] ? Json() : throw std::runtime_error(complaint); });
}

void World::send(int to, std::span<const uint32_t> words) const {
    MPI_Request request;
    MPI_Isend(words.data(), count_of(words), MPI_UINT32_T, to, words_tag, MPI_COMM_WORLD, &request);
    wait_for(request);
}

void World::send(int to, std::span<const float> numbers) const {
    MPI_Request request;
    MPI_Isend(numbers.data(), count_of(numbers), MPI_FLOAT, to, numbers_tag, MPI_COMM_WORLD,
              &request);
    wait_for(request);
}

std::vector<uint32_t> World::receive_words(int from) const {
    MPI_Status status;
    wait_until([&] {
        int has_come = 0;
        MPI_Iprobe(from, words_tag, MPI_COMM_WORLD, &has_come, &status);
        return has_come != 0;
    });
    int count = 0;
    MPI_Get_count(&status, MPI_UINT32_T, &count);
    std::vector<uint32_t> words(count);
    MPI_Recv(words.data(), count, MPI_UINT32_T, from, words_tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return words;
}

} // namespace backplane::cluster
