#include "plugin_names.hpp"

#include <unistd.h>

#include "log.hpp"
#include "mock_plugins.hpp"
#include "testing.hpp"

using namespace backplane;
using namespace backplane::test;
namespace fs = std::filesystem;

namespace {

constexpr const char *address = "0000:3b:00.0";

// A CPU plugin, and a /sys and /dev with a network card and a server's display adapter in them.
struct PciBus : MockPlugins {
    PciBus() {
        unsetenv("CUDA_VISIBLE_DEVICES");
        settings = Settings(Settings::Environment{{"BACKPLANE_SYSROOT", root.path()}});
        add("cpu", BP_KIND_CPU);
        plug_in("0000:01:00.0", "0x020000", "0x8086", "ixgbe");
        plug_in("0000:02:00.0", "0x030000", "0x1a03", "ast");
    }

    void plug_in(const std::string &slot, const std::string &kind, const std::string &vendor,
                 const std::string &driver) const {
        const fs::path folder = root / "sys/bus/pci/devices" / slot;
        write_file(folder / "class", kind + "\n");
        write_file(folder / "vendor", vendor + "\n");
        write_file(folder / "device", "0x2330\n");
        if (!driver.empty()) {
            fs::create_symlink("../../drivers/" + driver, folder / "driver");
        }
    }

    void plug_in_amd_card() const {
        plug_in(address, "0x030000", "0x1002", "amdgpu");
        fs::create_directories(root / "sys/class/drm/renderD128");
        fs::create_symlink(root / "sys/bus/pci/devices" / address,
                           root / "sys/class/drm/renderD128/device");
    }

    UnusedCard only_card() const {
        const std::vector<UnusedCard> cards = unused_cards(open());
        REQUIRE(cards.size() == 1);
        return cards[0];
    }

    RunResult list() const {
        std::vector<std::string> arguments = flags;
        arguments.emplace_back("--list-devices");
        return run_host(arguments, {.environment = {{"BACKPLANE_SYSROOT", root.path()}}});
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

TEST_CASE_METHOD(PciBus, "a card that no plugin serves is named, with what to install") {
    CHECK(unused_cards(open()).empty());
    plug_in(address, "0x030200", "0x10de", "nvidia");
    write_file(root / "dev/nvidiactl", "");
    CHECK_THAT(list().out, has_text("0000:3b:00.0  NVIDIA GPU 10de:2330, kernel driver: nvidia") &&
                               has_text("install the plugin cuda"));
    CHECK_FALSE(only_card().is_deliberate);

    add("cuda", BP_KIND_GPU, {{"fault", "declines"}});
    CHECK(only_card().hint == "install one");
    set("cuda.fault", "none");
    set("cuda.pci", "0000:3c:00.0");
    CHECK_THAT(only_card().reason, has_text("not this one"));
    set("cuda.pci", "0000:3B:00.0");
    CHECK(unused_cards(open()).empty());
}

TEST_CASE_METHOD(PciBus, "a card has its name from the PCI database, and so has an accelerator") {
    write_file(root / GENERATE("usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids"),
               "# A list\n10dd  Other\n\t2330  Wrong\n10de  NVIDIA Corporation\n\t2321  Older\n"
               "\t\t10de 2330  A board\n# A remark\n\t2330  GH100 [H100 SXM5 80GB]\n"
               "1da3  Habana Labs Ltd.\n1da4  Later\n\t2330  Wrong\n");
    plug_in(address, "0x030200", "0x10de", "nvidia");
    plug_in("0000:4c:00.0", "0x120000", "0x1da3", "habanalabs");
    const std::vector<UnusedCard> cards = unused_cards(open());
    REQUIRE(cards.size() == 2);
    CHECK(cards[0].description == "NVIDIA GH100 [H100 SXM5 80GB] 10de:2330");
    CHECK(cards[1].description == "Habana Labs Ltd. accelerator 1da3:2330");
    CHECK_THAT(cards[1].reason, has_text("no installed plugin serves"));

    add("gaudi", BP_KIND_ACCELERATOR, {{"pci", "0000:4c:00.0"}});
    CHECK(only_card().address == address);
}

TEST_CASE_METHOD(PciBus, "a card's kernel driver may be what is wrong") {
    const auto [driver, reason, hint] = GENERATE(table<std::string, std::string, std::string>({
        {"nouveau", "nouveau, which cannot run CUDA", "install NVIDIA's driver"},
        {"", "no kernel driver", "install NVIDIA's driver"},
        {"vfio-pci", "virtual machines", "bind"},
    }));
    plug_in(address, "0x030000", "0x10de", driver);
    const UnusedCard card = only_card();
    CHECK(card.kernel_driver == driver);
    CHECK_THAT(card.reason, has_text(reason));
    CHECK_THAT(card.hint, has_text(hint));
    CHECK(card.is_deliberate == (driver == "vfio-pci"));
}

TEST_CASE_METHOD(PciBus, "a run on the CPU warns of a card, unless it was kept out on purpose") {
    plug_in_amd_card();
    add("vulkan", BP_KIND_GPU, {{"fault", "declines"}});
    CHECK_THAT(only_card().text(), has_text(node) && has_text("container"));

    const auto warnings = [&](const char *device_text) {
        std::string text;
        set_log_sink([&](LogLevel, std::string_view message) { text += message; });
        choose_devices(open(), device_text);
        set_log_sink({});
        return text;
    };
    CHECK(warnings("").empty());
    write_file(node, "");
    CHECK_THAT(warnings(""), has_text("the AMD GPU 1002:2330 at 0000:3b:00.0 is not used"));
    CHECK(warnings("none").empty());
}

TEST_CASE_METHOD(PciBus, "a card that the user may not open is reported, with the group to join") {
    plug_in_amd_card();
    add("vulkan", BP_KIND_GPU, {{"fault", "declines"}});
    write_file(node, "");
    fs::permissions(node, fs::perms::none);
    const Registry registry = open();
    const WithoutRoot without_root;
    SKIP_UNLESS(without_root.holds, "this process cannot stop being root");

    const std::vector<UnusedCard> cards = unused_cards(registry);
    REQUIRE(cards.size() == 1);
    CHECK_THAT(cards[0].reason, has_text("may not open " + node.string()));
    CHECK_THAT(cards[0].hint, has_text("`render`"));
}
