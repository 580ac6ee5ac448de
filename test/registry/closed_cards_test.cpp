#include "closed_cards.hpp"

#include <unistd.h>

#include "testing.hpp"

using namespace backplane;
using namespace backplane::test;
namespace fs = std::filesystem;

namespace {

// One card, as the kernel shows it.
struct Machine {
    Machine() {
        for (const char *name : {"card0", "renderD128"}) {
            const fs::path entry = root / "sys/class/drm" / name;
            fs::create_directories(entry);
            fs::create_symlink("../../../0000:3b:00.0", entry / "device");
        }
    }

    TemporaryDirectory root;
    fs::path node = root / "dev/dri/renderD128";
};

// Root may open anything, but access() judges by the real user.
struct WithoutRoot {
    static constexpr uid_t nobody = 65534;
    static constexpr auto unchanged = static_cast<uid_t>(-1);

    WithoutRoot() : holds(user != 0 || setresuid(nobody, unchanged, unchanged) == 0) {}
    ~WithoutRoot() { std::ignore = setresuid(user, unchanged, unchanged); }

    uid_t user = getuid();
    bool holds;
};

} // namespace

TEST_CASE_METHOD(Machine, "a card without its node is reported, unless a device reaches it") {
    const std::vector<ClosedCard> cards = closed_cards({}, root.path());
    REQUIRE(cards.size() == 1);
    CHECK(cards[0].address == "0000:3b:00.0");
    CHECK_FALSE(cards[0].lacks_permission);
    CHECK_THAT(cards[0].reason, has_text(node));
    CHECK_THAT(cards[0].hint, has_text("container"));

    const Device devices[] = {{.info = {.pci_address = "0000:3B:00.0"}}};
    CHECK(closed_cards(devices, root.path()).empty());
    write_file(node, "");
    CHECK(closed_cards({}, root.path()).empty());
    CHECK(closed_cards({}, root / "without sysfs").empty());
}

TEST_CASE_METHOD(Machine, "a card that the user may not open is reported, with the group to join") {
    write_file(node, "");
    fs::permissions(node, fs::perms::none);
    const WithoutRoot without_root;
    SKIP_UNLESS(without_root.holds, "this process cannot stop being root");

    const std::vector<ClosedCard> cards = closed_cards({}, root.path());
    REQUIRE(cards.size() == 1);
    CHECK(cards[0].lacks_permission);
    CHECK_THAT(cards[0].reason, has_text("may not open " + node.string()));
    CHECK_THAT(cards[0].hint, has_text("`render`"));
}
