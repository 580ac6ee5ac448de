#include "response_store.hpp"

namespace backplane::server {
namespace {

size_t bytes_of(const StoredResponse &response) {
    constexpr size_t bookkeeping = 512;
    size_t bytes = bookkeeping + response.body.capacity();
    constexpr size_t item_bookkeeping = 96;
    for (const auto *items : {&response.input, &response.output}) {
        for (const StoredItem &item : *items) {
            bytes += item_bookkeeping + item->capacity();
        }
    }
    return bytes;
}

} // namespace

void ResponseStore::add(const std::string &scope, const std::string &id, StoredResponse response) {
    const size_t bytes = bytes_of(response);
    std::list<Entry> added = {
        {id, std::make_shared<const StoredResponse>(std::move(response)), bytes}};

    const std::lock_guard lock(mutex_);
    Scope &own = scopes_[scope];
    own.by_id.emplace(id, added.begin());
    own.entries.splice(own.entries.end(), added);
    for (own.bytes += bytes; own.bytes > max_bytes;) {
        own.erase(own.entries.front().id);
    }
}

std::shared_ptr<const StoredResponse> ResponseStore::find(const std::string &scope,
                                                          const std::string &id) {
    const std::lock_guard lock(mutex_);
    Scope &own = scopes_[scope];
    const auto found = own.by_id.find(id);
    if (found == own.by_id.end()) {
        return nullptr;
    }
    own.entries.splice(own.entries.end(), own.entries, found->second);
    return found->second->response;
}

bool ResponseStore::erase(const std::string &scope, const std::string &id) {
    const std::lock_guard lock(mutex_);
    return scopes_[scope].erase(id);
}

bool ResponseStore::Scope::erase(const std::string &id) {
    const auto node = by_id.extract(id);
    if (node) {
        bytes -= node.mapped()->bytes;
        entries.erase(node.mapped());
    }
    return !node.empty();
}

} // namespace backplane::server
