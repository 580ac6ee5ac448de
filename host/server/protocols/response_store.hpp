// Keeps recent responses in memory, so that a later request can go on from one.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace backplane::server {

// An item of a conversation, as JSON. All the requests and responses that have it share one copy.
using StoredItem = std::shared_ptr<const std::string>;

struct StoredResponse {
    std::vector<StoredItem> input; // with all earlier turns, and without the instructions
    std::vector<StoredItem> output;
    std::string body; // as the client got it
};

// Each scope has its own responses and its own room. Any thread may use it.
class ResponseStore {
public:
    static constexpr size_t max_bytes = 64 << 20; // of one scope

    // Forgets the responses that were used longest ago, as far as room is needed.
    void add(const std::string &scope, const std::string &id, StoredResponse response);

    // Returns null if the scope has no such response.
    std::shared_ptr<const StoredResponse> find(const std::string &scope, const std::string &id);

    // Returns false if the scope has no such response.
    bool erase(const std::string &scope, const std::string &id);

private:
    struct Entry {
        std::string id;
        std::shared_ptr<const StoredResponse> response;
        size_t bytes = 0;
    };

    struct Scope {
        bool erase(const std::string &id);

        std::list<Entry> entries; // the one that was used longest ago is first
        std::map<std::string, std::list<Entry>::iterator> by_id;
        size_t bytes = 0;
    };

    std::mutex mutex_;
    std::map<std::string, Scope> scopes_;
};

} // namespace backplane::server
