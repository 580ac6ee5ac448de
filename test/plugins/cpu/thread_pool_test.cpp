#include "thread_pool.hpp"

#include <algorithm>

#include "machine.hpp"
#include "testing.hpp"

using namespace backplane::cpu;

TEST_CASE("every task runs once, and after all those of the stage before") {
    const auto more_than_cores = static_cast<uint32_t>(allowed_cpus().size() + 3);
    ThreadPool pool(GENERATE_COPY(1U, 2U, 5U, more_than_cores));
    const bool is_short_step = GENERATE(false, true);
    CAPTURE(pool.size(), is_short_step);

    // An odd number of stages, so that jobs start on either of a worker's counters.
    const std::vector<uint32_t> task_counts = {7, 0, 1, 1000, 2, 3, 64};
    for (int job = 0; job < 20; ++job) {
        // Not atomic, so that ThreadSanitizer checks the order of the stages too.
        std::vector<std::vector<int>> runs(task_counts.size());
        for (size_t stage = 0; stage < runs.size(); ++stage) {
            runs[stage].resize(task_counts[stage]);
        }
        std::atomic<uint32_t> whole_stages_seen = 0;
        pool.run([&](Worker &worker) {
            ReadAhead nothing;
            if (is_short_step) {
                worker.begin_short_step(nothing);
            }
            for (std::vector<int> &stage : runs) {
                worker.share(stage.size(), [&](uint32_t task) { ++stage[task]; });
                whole_stages_seen += std::ranges::count(stage, 1) == std::ssize(stage);
            }
            worker.end_step();
        });
        REQUIRE(whole_stages_seen == runs.size() * pool.size());
    }
}

TEST_CASE("workers take over the share of one that is held up") {
    ThreadPool pool(3);
    std::atomic<uint32_t> done = 0;
    std::atomic<uint32_t> done_by_latecomer = 0;
    pool.run([&](Worker &worker) {
        const bool is_late = worker.index() == 1;
        while (is_late && done < 30) {
            std::this_thread::yield();
        }
        worker.share(30, [&](uint32_t) {
            done_by_latecomer += is_late;
            ++done;
        });
    });
    CHECK(done == 30);
    CHECK(done_by_latecomer == 0);
}

TEST_CASE("workers that have gone to sleep wake for the next job") {
    ThreadPool pool(3);
    std::atomic<uint32_t> runs = 0;
    for (int job = 0; job < 40; ++job) {
        // Around the 2 ms for which they spin.
        std::this_thread::sleep_for(std::chrono::microseconds(100 * job));
        pool.run([&](Worker &) { ++runs; });
    }
    CHECK(runs == 40 * 3);
}
