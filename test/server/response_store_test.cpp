#include "protocols/response_store.hpp"

#include "testing.hpp"

using backplane::server::ResponseStore;

TEST_CASE("a full store forgets what its own scope used longest ago") {
    // Four of these fit, and five do not.
    const std::string body(ResponseStore::max_bytes / 5 + 1, 'x');
    ResponseStore store;
    store.add("alice", "a", {.body = "hers"});
    for (const char *id : {"a", "b", "c", "d"}) {
        store.add("bob", id, {.body = body});
    }
    REQUIRE(store.find("bob", "a"));
    store.add("bob", "e", {.input = {std::make_shared<const std::string>(body)}});

    CHECK_FALSE(store.find("bob", "b"));
    for (const char *id : {"a", "c", "d", "e"}) {
        CHECK(store.find("bob", id));
    }
    CHECK(store.find("alice", "a")->body == "hers");
    CHECK_FALSE(store.find("alice", "c"));
}
