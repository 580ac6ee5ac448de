// The ranks of an MPI job, and the messages between them.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "machine_share.hpp"

namespace backplane::cluster {

using Json = nlohmann::ordered_json;

// Every rank has thrown this, with the same text, which names the rank at fault.
class JobFailure : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

// A message that has been asked for. One that is not waited for is withdrawn.
class Receipt {
public:
    Receipt(int from, std::span<float> destination);
    Receipt(Receipt &&) noexcept;
    ~Receipt();

    void wait();

private:
    struct Request;
    std::unique_ptr<Request> request_;
};

// A process makes one. A rank that waits sleeps, the longer the more it has waited, since MPI's own
// calls would keep a core busy under an idle server.
class World {
public:
    World();

    // Every rank must call it last, unless one aborts.
    void finish();
    [[noreturn]] void abort() const;

    int rank() const { return rank_; }
    int size() const { return static_cast<int>(hosts_.size()); }
    const std::string &host(int rank) const { return hosts_[rank]; }

    // "rank 2 on node07"
    std::string name(int rank) const;

    // All ranks call these together. Each gets the values of all, or that of rank 0.
    std::vector<Json> exchange(const Json &own) const;
    Json broadcast(const Json &value) const;

    // The same for claims, of the ranks on this machine alone; with this rank's place among them.
    std::pair<Claims, size_t> among_neighbours(const std::vector<std::string> &own) const;

    // Exchanges what `work` returns. If it throws on any rank, all throw the first one's failure.
    std::vector<Json> agree(const std::function<Json()> &work) const;

    // Fails so, with the complaint, at the first rank whose value is not that of rank 0.
    void require_same(const std::function<Json()> &value, const std::string &complaint) const;

    // Messages between two ranks keep their order. A send may wait for the receiver.
    void send(int to, std::span<const uint32_t> words) const;
    void send(int to, std::span<const float> numbers) const;
    std::vector<uint32_t> receive_words(int from) const;

private:
    int rank_ = 0;
    std::vector<std::string> hosts_;
};

} // namespace backplane::cluster
