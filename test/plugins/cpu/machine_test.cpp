// The CPU plugins' view of a Linux machine.
#include <sched.h>

#include <thread>

#include "machine.hpp"
#include "testing.hpp"

using namespace backplane::cpu;
using namespace backplane::test;

namespace {

constexpr uint64_t gibibyte = 1 << 30;

// Eight CPUs and 64 GiB, of which 48 are available.
struct FakeMachine {
    FakeMachine() {
        write_file(root / "proc/meminfo", "MemTotal:       67108864 kB\n"
                                          "MemFree:         1048576 kB\n"
                                          "MemAvailable:   50331648 kB\n");
    }

    void join(const std::string &groups) const { write_file(root / "proc/self/cgroup", groups); }

    void set(const std::string &file, const std::string &text) const {
        write_file(root / ("sys/fs/cgroup/" + file), text + "\n");
    }

    static std::string gibibytes(uint64_t count) { return std::to_string(count * gibibyte); }

    Machine describe(const std::vector<uint32_t> &cpus = {0, 1, 2, 3, 4, 5, 6, 7}) const {
        return describe_machine(cpus, root.path());
    }

    TemporaryDirectory root;
};

} // namespace

TEST_CASE_METHOD(FakeMachine, "the caches and a limit on memory are described") {
    CHECK(describe().caches.empty());
    CHECK_FALSE(describe().memory_limit);

    const auto add_cache = [&](const std::string &index, const char *level, const char *type,
                               const char *size) {
        const auto folder = root / ("sys/devices/system/cpu/cpu2/cache/index" + index);
        write_file(folder / "level", level);
        write_file(folder / "type", type);
        write_file(folder / "size", size);
    };
    add_cache("0", "1", "Data", "48K");
    add_cache("1", "1", "Instruction", "32K");
    add_cache("2", "2", "Unified", "2048K");
    CHECK(describe({2, 3}).caches == "L1d 48K, L1i 32K, L2 2048K");

    join("0::/job\n");
    set("job/memory.max", gibibytes(4));
    CHECK(describe().memory_limit == 4 * gibibyte);
}

TEST_CASE_METHOD(FakeMachine, "without limits the whole machine counts") {
    SECTION("no control groups") {}
    SECTION("version 2") {
        join("0::/job\n");
        set("job/cpu.max", "max 100000");
        set("job/memory.max", "max");
    }
    SECTION("version 1") {
        join("4:memory:/\n3:cpu,cpuacct:/\n");
        set("cpu/cpu.cfs_quota_us", "-1");
        set("cpu/cpu.cfs_period_us", "100000");
        set("memory/memory.limit_in_bytes", "9223372036854771712");
    }
    const Machine machine = describe();
    CHECK(machine.default_threads() == 8);
    CHECK(machine.memory_total == 64 * gibibyte);
    CHECK(machine.memory_free == 48 * gibibyte);
}

TEST_CASE_METHOD(FakeMachine, "each allowed core gets one thread") {
    for (int cpu = 0; cpu < 8; ++cpu) {
        const std::string folder = "sys/devices/system/cpu/cpu" + std::to_string(cpu);
        write_file(root / (folder + "/topology/thread_siblings_list"),
                   std::to_string(cpu % 4) + "," + std::to_string(cpu % 4 + 4) + "\n");
    }
    CHECK(describe().default_threads() == 4);
    CHECK(describe({1, 5}).default_threads() == 1);
    CHECK(describe({1, 6, 7}).default_threads() == 3);
}

TEST_CASE("the allowed CPUs follow the affinity mask") {
    const uint32_t last = allowed_cpus().back();
    std::vector<uint32_t> seen;
    std::thread([&] { // a mask belongs to one thread
        cpu_set_t mask[8] = {};
        CPU_SET_S(last, sizeof mask, mask);
        sched_setaffinity(0, sizeof mask, mask);
        seen = allowed_cpus();
    })
        .join();
    CHECK(seen == std::vector{last});
}

TEST_CASE_METHOD(FakeMachine, "the tightest quota of version 2 bounds the threads") {
    join("0::/pod/container\n");
    set("pod/container/cpu.max", "600000 100000");
    CHECK(describe().default_threads() == 6);
    CHECK(describe({0, 1}).default_threads() == 2);

    set("pod/cpu.max", "175000 50000");
    CHECK(describe().default_threads() == 3);

    set("cpu.max", "20000 100000");
    CHECK(describe().default_threads() == 1);
}

TEST_CASE_METHOD(FakeMachine, "a container of version 1 finds its quota at the top") {
    join("5:cpuset:/other\n3:cpu,cpuacct:/docker/1234\n");
    set("cpu/cpu.cfs_quota_us", "400000");
    set("cpu/cpu.cfs_period_us", "100000");
    set("cpu/other/cpu.cfs_quota_us", "100000");
    set("cpu/other/cpu.cfs_period_us", "100000");
    CHECK(describe().default_threads() == 4);
}

TEST_CASE_METHOD(FakeMachine, "file cache under a memory limit counts as free") {
    SECTION("version 2") {
        join("0::/pod/container\n");
        set("pod/container/memory.max", "max");
        set("pod/memory.max", gibibytes(8));
        set("pod/memory.current", gibibytes(7));
        set("pod/memory.stat", "anon " + gibibytes(2) + "\ninactive_file " + gibibytes(4) +
                                   "\nactive_file " + gibibytes(1));
    }
    SECTION("version 1") {
        join("4:memory:/job\n");
        set("memory/job/memory.limit_in_bytes", gibibytes(8));
        set("memory/job/memory.usage_in_bytes", gibibytes(7));
        set("memory/job/memory.stat", "inactive_file 0\nactive_file 0\ntotal_inactive_file " +
                                          gibibytes(4) + "\ntotal_active_file " + gibibytes(1));
    }
    CHECK(describe().memory_total == 8 * gibibyte);
    CHECK(describe().memory_free == 6 * gibibyte);
}

TEST_CASE_METHOD(FakeMachine, "a group that is over its limit has nothing free") {
    join("0::/\n");
    set("memory.max", gibibytes(1));
    set("memory.current", gibibytes(2));
    CHECK(describe().memory_free == 0);
}
