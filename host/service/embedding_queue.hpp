// Lets the texts of any number of requests share an encoder's steps.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "encoder.hpp"
#include "request_queue.hpp"
#include "turn_lock.hpp"

namespace backplane {

// The texts of one request.
struct EmbeddingJob {
    struct Text {
        std::vector<int32_t> tokens;
        uint32_t selected = 0;
        std::vector<float> segments; // for the port of that name, or none
    };

    std::vector<Text> texts;
    std::function<bool()> is_cancelled; // may be empty; the queue's thread asks it before each step

    // The queue's thread calls this once, with a row for each text or with the reason for none. It
    // must not wait or throw.
    std::function<void(std::vector<float> rows, std::exception_ptr error)> done;
};

// This is the error of a job that was cancelled.
struct EmbeddingCancelled : std::runtime_error {
    EmbeddingCancelled() : std::runtime_error("the request was cancelled") {}
};

// It has a thread for the steps. Jobs take turns text by text, so a query does not wait for the
// end of a large batch.
class EmbeddingQueue {
public:
    // A step is filled up to `step_tokens`, and a longer text has one to itself. The encoder must
    // outlive the queue, and its output `embedding` has rows of `width` numbers. Each step holds
    // `session_turns`, if the encoder shares a session with other models.
    EmbeddingQueue(Encoder &encoder, uint32_t step_tokens, size_t width,
                   std::shared_ptr<TurnLock> session_turns);

    // Stops, and waits for the thread.
    ~EmbeddingQueue();

    EmbeddingQueue(const EmbeddingQueue &) = delete;
    EmbeddingQueue &operator=(const EmbeddingQueue &) = delete;

    // Throws QueueClosed once a device has failed, and QueueFull if other jobs wait and all would
    // hold more than `capacity` tokens and numbers. The job has at least one text.
    void add(EmbeddingJob job, size_t capacity = SIZE_MAX);

    // Returns what `add` throws since a device has failed, or null.
    std::exception_ptr failure() const;

    // The queue's thread calls this when a device fails. It must be set before the first job.
    void when_failed(std::function<void(const QueueClosed &)> handler) {
        on_failure_ = std::move(handler);
    }

    // Has the jobs that are left end with QueueClosed after the steps in flight, and returns at
    // once.
    void stop();

private:
    struct Progress {
        EmbeddingJob job;
        std::vector<float> rows;
        size_t size = 0; // its tokens and numbers
        size_t started = 0;
        size_t finished = 0;
    };

    struct Seat {
        std::shared_ptr<Progress> owner;
        size_t text;
    };
    using Step = std::vector<Seat>;

    void work();
    bool take_arrivals();
    void start_step();
    void finish_step();
    void end(Progress &progress, const std::exception_ptr &error);
    void close(const std::exception_ptr &device_failure, const std::string &message);

    Encoder &encoder_;
    const uint32_t step_tokens_;
    const size_t width_;
    const std::shared_ptr<TurnLock> session_turns_;
    std::function<void(const QueueClosed &)> on_failure_;

    mutable std::mutex mutex_; // guards these four
    std::deque<std::shared_ptr<Progress>> arrivals_;
    size_t held_ = 0; // the sizes of the jobs that have not ended
    std::exception_ptr closed_;
    bool is_stopping_ = false;
    std::condition_variable changed_;

    // Only the thread uses these.
    std::deque<std::shared_ptr<Progress>> turns_; // the jobs with texts that have not started
    std::deque<Step> in_flight_;

    std::thread thread_;
};

} // namespace backplane
