#include "embedding_queue.hpp"

#include <algorithm>
#include <utility>

#include "embedder_graph.hpp"

namespace backplane {

EmbeddingQueue::EmbeddingQueue(Encoder &encoder, uint32_t step_tokens, size_t width,
                               std::shared_ptr<TurnLock> session_turns)
    : encoder_(encoder), step_tokens_(step_tokens), width_(width),
      session_turns_(std::move(session_turns)), thread_([this] { work(); }) {}

EmbeddingQueue::~EmbeddingQueue() {
    stop();
    thread_.join();
}

void EmbeddingQueue::stop() {
    {
        const std::lock_guard lock(mutex_);
        is_stopping_ = true;
    }
    changed_.notify_one();
}

void EmbeddingQueue::add(EmbeddingJob job, size_t capacity) {
    const auto progress = std::make_shared<Progress>();
    progress->job = std::move(job);
    progress->rows.resize(progress->job.texts.size() * width_);
    progress->size = progress->rows.size();
    for (const EmbeddingJob::Text &text : progress->job.texts) {
        progress->size += text.tokens.size();
    }
    {
        const std::lock_guard lock(mutex_);
        if (closed_) {
            std::rethrow_exception(closed_);
        }
        if (held_ != 0 && held_ + progress->size > capacity) {
            throw QueueFull("too many texts are waiting to be embedded; try again later");
        }
        arrivals_.push_back(progress);
        held_ += progress->size;
    }
    changed_.notify_one();
}

std::exception_ptr EmbeddingQueue::failure() const {
    const std::lock_guard lock(mutex_);
    return closed_;
}

// A GPU gets its next step while it computes one.
void EmbeddingQueue::work() {
    const size_t depth = encoder_.can_run_ahead() ? 2 : 1;
    try {
        while (take_arrivals()) {
            if (!turns_.empty() && session_turns_) {
                const std::lock_guard turn(*session_turns_);
                start_step();
                finish_step();
            } else if (!turns_.empty() && in_flight_.size() < depth) {
                start_step();
            } else if (!in_flight_.empty()) {
                finish_step();
            }
        }
        while (!in_flight_.empty()) {
            finish_step();
        }
        close(nullptr, "the model was unloaded");
    } catch (const std::exception &error) {
        close(std::current_exception(), error.what());
    }
}

// Waits until there is work, and returns false once the queue is to stop.
bool EmbeddingQueue::take_arrivals() {
    {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] {
            return is_stopping_ || !arrivals_.empty() || !turns_.empty() || !in_flight_.empty();
        });
        if (is_stopping_) {
            return false;
        }
        turns_.insert(turns_.end(), arrivals_.begin(), arrivals_.end());
        arrivals_.clear();
    }
    std::erase_if(turns_, [&](const std::shared_ptr<Progress> &progress) {
        if (progress->job.is_cancelled && progress->job.is_cancelled()) {
            end(*progress, std::make_exception_ptr(EmbeddingCancelled()));
        }
        return !progress->job.done;
    });
    return true;
}

// The step ends before the first text that does not fit, which then opens the next one.
void EmbeddingQueue::start_step() {
    Step &step = in_flight_.emplace_back();
    std::vector<EncoderSequence> sequences;
    std::deque<EncoderInput> inputs;
    for (Encoder::Load load; !turns_.empty(); turns_.pop_front()) {
        const std::shared_ptr<Progress> progress = turns_.front();
        const EmbeddingJob::Text &text = progress->job.texts[progress->started];
        const auto length = static_cast<uint32_t>(text.tokens.size());
        load = load.with(length, 1);
        if (!step.empty() && (load.tokens > step_tokens_ || !encoder_.fits(load))) {
            break;
        }
        sequences.push_back({length, text.tokens, {&text.selected, 1}});
        if (!text.segments.empty()) {
            inputs.push_back({segment_port, text.segments});
            sequences.back().inputs = {&inputs.back(), 1};
        }
        step.push_back({progress, progress->started});
        if (++progress->started < progress->job.texts.size()) {
            turns_.push_back(progress);
        }
    }
    encoder_.submit(sequences);
}

void EmbeddingQueue::finish_step() {
    const EncoderOutputs &outputs = encoder_.wait();
    const Step &step = in_flight_.front();
    for (size_t index = 0; index < step.size(); ++index) {
        Progress &progress = *step[index].owner;
        std::ranges::copy(outputs.rows(embedding_port, index),
                          progress.rows.data() + step[index].text * width_);
        if (++progress.finished == progress.job.texts.size()) {
            end(progress, nullptr);
        }
    }
    in_flight_.pop_front();
}

// A job that has ended keeps its rows for as long as a step may still write to them.
void EmbeddingQueue::end(Progress &progress, const std::exception_ptr &error) {
    const auto done = std::exchange(progress.job.done, nullptr);
    if (!done) {
        return;
    }
    {
        const std::lock_guard lock(mutex_);
        held_ -= progress.size;
    }
    done(error ? std::vector<float>() : std::move(progress.rows), error);
}

void EmbeddingQueue::close(const std::exception_ptr &device_failure, const std::string &message) {
    const QueueClosed closed(message, device_failure);
    const std::exception_ptr error = std::make_exception_ptr(closed);
    std::unique_lock lock(mutex_);
    closed_ = error;
    lock.unlock(); // Nothing arrives from here on.
    if (device_failure && on_failure_) {
        on_failure_(closed);
    }
    for (const Step &step : in_flight_) {
        for (const Seat &seat : step) {
            end(*seat.owner, error);
        }
    }
    for (const auto *jobs : {&turns_, &arrivals_}) {
        for (const std::shared_ptr<Progress> &progress : *jobs) {
            end(*progress, error);
        }
    }
}

} // namespace backplane
