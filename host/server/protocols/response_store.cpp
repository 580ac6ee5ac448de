#include "response_store.hpp"

namespace backplane::server {
namespace {

size_t bytes_of(const StoredResponse &response) {
    constexpr size_t bookkeeping = 512;
    size_t bytes = bookkeeping + response.body.capacity();
    for (const std::string &item : response.output) {
        bytes += sizeof(item) + item.capacity();
    }
    for (const ChatMessage &message : response.input) {
        bytes += sizeof(message) + message.content.capacity() + message.reasoning.capacity() +
                 message.tool_call_id.capacity();
        for (const ToolCall &call : message.tool_calls) {
            bytes += sizeof(call) + call.id.capacity() + call.name.capacity() +
                     call.arguments.capacity();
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
