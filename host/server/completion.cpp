#include "completion.hpp"

#include <fmt/core.h>

#include "clock.hpp"

namespace backplane::server {
namespace {

// A response that does not stream is written in batches of this many events.
constexpr size_t events_in_a_batch = 64;

} // namespace

class Completions::Completion : public std::enable_shared_from_this<Completion> {
public:
    Completion(Completions &owner, ModelPool::Lease model, Generation &generation,
               std::shared_ptr<Client> client)
        : owner_(owner), client_(std::move(client)), streams_(generation.stream),
          answers_each_(generation.answers_each), model_(std::move(model)),
          writer_(std::move(generation.writer)),
          answers_(generation.requests.size() * answers_each_), unfinished_(answers_.size()) {
        for (const Request &request : generation.requests) {
            totals_.prompt_tokens += request.prompt.tokens.size();
        }
    }

    // Begins the response, once the model has taken the requests.
    void open(std::vector<RequestQueue::Ticket> tickets, const std::string &content_type) {
        tickets_ = std::move(tickets);
        try {
            client_->report(totals_);
            client_->when_left([self = shared_from_this()] { self->abandon(); });
            writer_->open(text_);
            if (streams_) {
                client_->begin_stream(content_type, std::exchange(text_, {}));
                has_begun_ = true;
            }
        } catch (const std::exception &) {
            fail(std::current_exception());
        }
        write();
    }

    // Runs within a step, so it only notes the event.
    bool take(size_t answer, Event event) {
        const std::lock_guard lock(mutex_);
        if (error_) {
            return false;
        }
        const bool is_urgent = streams_ || std::holds_alternative<Finished>(event);
        try {
            inbox_.push_back({answer, std::move(event), Client::Clock::now()});
        } catch (const std::bad_alloc &) {
            error_ = std::current_exception();
        }
        if (is_urgent || error_ || inbox_.size() >= events_in_a_batch) {
            schedule();
        }
        return !error_;
    }

    // Ends the response with this error, after the events that have come so far.
    void interrupt(const std::exception_ptr &error) {
        {
            const std::lock_guard lock(mutex_);
            error_ = error_ ? error_ : error;
            schedule();
        }
        owner_.writers_.wake();
    }

private:
    struct TimedEvent {
        size_t answer;
        Event event;
        Client::Clock::time_point time;
    };

    struct AnswerProgress {
        size_t tokens = 0;
        Client::Clock::time_point last_token;
    };

    // The work is cancelled here and not by a writer, so that it ends before the next step.
    void abandon() {
        cancel();
        interrupt(std::make_exception_ptr(std::runtime_error("the client has left")));
    }

    void cancel() {
        if (const ModelPool::Lease model = hold_model()) {
            model->generator->loaded.queue().cancel(tickets_);
        }
    }

    ModelPool::Lease hold_model() {
        const std::lock_guard lock(mutex_);
        return model_;
    }

    // The caller holds the mutex.
    void schedule() {
        if (!is_scheduled_) {
            owner_.writers_.add([self = shared_from_this()] { self->write(); });
            is_scheduled_ = true;
        }
    }

    // Writes the events that have come. Those that come meanwhile wait behind other responses.
    void write() {
        std::unique_lock lock(mutex_);
        batch_.swap(inbox_);
        const std::exception_ptr error = error_;
        lock.unlock();
        try {
            if (writer_) {
                write_batch();
            }
            if (writer_ && error) {
                std::rethrow_exception(error);
            }
        } catch (const std::exception &) {
            fail(std::current_exception());
        }
        batch_.clear();

        lock.lock();
        is_scheduled_ = !writer_; // A response that has ended is never written again.
        if (writer_ && (error_ || !inbox_.empty())) {
            schedule();
            lock.unlock();
            owner_.writers_.wake();
        }
    }

    void write_batch() {
        for (TimedEvent &timed : batch_) {
            count(timed);
            writer_->write(timed.answer, std::move(timed.event), text_);
        }
        client_->report(totals_);
        if (unfinished_ == 0) {
            writer_->close(text_);
            if (streams_) {
                client_->end_stream(std::move(text_));
            } else {
                client_->respond({std::move(text_)});
            }
            end();
        } else if (streams_) {
            client_->write(std::exchange(text_, {}));
        }
    }

    // Throws the error of an answer that has failed.
    void count(const TimedEvent &timed) {
        AnswerProgress &answer = answers_[timed.answer];
        if (std::holds_alternative<Token>(timed.event)) {
            count_token(answer, timed.time);
        } else if (const Finished *finished = std::get_if<Finished>(&timed.event)) {
            if (finished->error) {
                std::rethrow_exception(finished->error);
            }
            while (answer.tokens < finished->usage.generated_tokens) {
                count_token(answer, timed.time); // The token that ends a text has no event.
            }
            if (timed.answer % answers_each_ == 0) { // A prompt counts once.
                totals_.cached_tokens += finished->usage.cached_tokens;
            }
            --unfinished_;
        }
    }

    void count_token(AnswerProgress &answer, Client::Clock::time_point time) {
        if (answer.tokens++ == 0) {
            const double seconds = seconds_between(client_->arrival(), time);
            owner_.metrics_.first_token.observe(seconds);
            totals_.first_token_seconds = totals_.first_token_seconds.value_or(seconds);
        } else {
            owner_.metrics_.between_tokens.observe(seconds_between(answer.last_token, time));
        }
        answer.last_token = time;
        ++totals_.generated_tokens;
    }

    void fail(const std::exception_ptr &exception) {
        cancel();
        try {
            client_->report(totals_);
            if (has_begun_) {
                const ApiError error = ApiError::from(exception);
                writer_->fail(error, text_);
                client_->end_stream(std::move(text_), &error);
            } else {
                std::string().swap(text_); // which may be what took the memory
                client_->refuse(ApiError::from(exception));
            }
        } catch (const std::exception &) {
            client_->abort();
        }
        end();
    }

    void end() {
        writer_.reset();
        let_go_of_model();
        const std::lock_guard lock(owner_.mutex_);
        owner_.under_way_.erase(shared_from_this());
    }

    // The scheduler may hold this object for longer, so the lease must not wait for its end.
    void let_go_of_model() {
        ModelPool::Lease last; // It is given back after the lock.
        const std::lock_guard lock(mutex_);
        last.swap(model_);
    }

    Completions &owner_;
    const std::shared_ptr<Client> client_;
    const bool streams_;
    const size_t answers_each_;
    std::vector<RequestQueue::Ticket> tickets_; // constant once the response is open

    std::mutex mutex_;       // guards these four
    ModelPool::Lease model_; // null once the response has ended
    std::vector<TimedEvent> inbox_;
    std::exception_ptr error_;
    bool is_scheduled_ = true; // `write` is queued or running, or `open` has yet to call it

    // Only the thread that runs `open` or `write` uses the rest.
    std::unique_ptr<ReplyWriter> writer_; // null once the response has ended
    std::vector<TimedEvent> batch_;
    std::string text_; // which is written and not yet sent
    bool has_begun_ = false;
    std::vector<AnswerProgress> answers_;
    size_t unfinished_;
    RequestTotals totals_;
};

Completions::Completions(Metrics &metrics, size_t threads) : metrics_(metrics), writers_(threads) {}

void Completions::start(ModelPool::Lease model, Generation generation,
                        std::shared_ptr<Client> client) {
    LoadedModel &loaded = model->generator->loaded;
    const size_t answers = generation.requests.size() * generation.answers_each;
    if (answers > loaded.queue().capacity()) {
        throw ApiError(400,
                       fmt::format("{} choices are more than the queue of {} holds; ask for fewer",
                                   answers, loaded.queue().capacity()),
                       "n");
    }
    const auto completion =
        std::make_shared<Completion>(*this, std::move(model), generation, std::move(client));
    std::set entry = {completion}; // allocated now, since nothing may fail after `submit`
    std::vector<RequestQueue::Ticket> tickets =
        loaded.submit(generation.requests, generation.answers_each,
                      std::bind_front(&Completion::take, completion));
    {
        const std::lock_guard lock(mutex_);
        under_way_.merge(entry);
    }
    completion->open(std::move(tickets), generation.content_type);
}

void Completions::fail_all(const std::exception_ptr &error) {
    const std::lock_guard lock(mutex_);
    for (const auto &completion : under_way_) {
        completion->interrupt(error);
    }
}

} // namespace backplane::server
