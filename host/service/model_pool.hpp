// The models of a server. Each is loaded when it is asked for, and unloaded when it has been idle
// for long, or when another needs its memory.
#pragma once

#include <deque>
#include <list>

#include "loaded_model.hpp"
#include "model_facts.hpp"
#include "turn_lock.hpp"

namespace backplane {

class EmbeddingModel;

// A model that generates text, with the server's settings for it. Any thread may use it.
struct ServedModel {
    LoadedModel &loaded;
    std::string name;
    Request defaults; // its `max_tokens` is a limit that no request can raise
    ChatOptions default_chat_options;
    bool splits_reasoning = true; // without this, reasoning stays in the text where it can

    const Tokenizer &tokenizer() const { return loaded.opened().tokenizer(); }
    uint32_t context() const { return loaded.engine().context(); }
    uint32_t vocabulary_size() const { return loaded.engine().vocabulary_size(); }
};

// A model that embeds or ranks texts.
struct ServedEmbedder {
    EmbeddingModel &loaded;
    std::string name;
};

// A model that clients may ask for.
struct OfferedModel {
    std::string name;
    std::filesystem::path path;
    int64_t modified = 0; // in seconds since 1970
    ModelFacts facts;
};

// Says where a loaded model is, and what it has taken there.
struct Footprint {
    std::vector<std::string> devices;
    uint32_t context = 0;
    uint64_t bytes = 0;
    uint64_t gpu_bytes = 0; // of those
};

// A model from its opening to its unloading.
class PooledModel {
public:
    virtual ~PooledModel() = default;

    virtual const OpenedModel &opened() const = 0;

    // Returns whether the devices have room for it beside the models that are loaded now.
    virtual bool fits() const = 0;

    virtual void load() = 0;
    virtual void unload() {}

    // These are valid once it is loaded, and it is then either a generator or an embedder.
    Footprint footprint;
    std::optional<ServedModel> generator;
    std::optional<ServedEmbedder> embedder;
    std::shared_ptr<TurnLock> step_turns; // set if a generator shares a session with other models
};

// No model has the name that was asked for.
struct NoSuchModel : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Where a pool's models come from. Several threads call it at once.
class ModelSource {
public:
    virtual ~ModelSource() = default;

    virtual std::vector<OfferedModel> list() = 0;

    // Throws NoSuchModel.
    virtual OfferedModel find(const std::string &name) = 0;

    // Reads the model's header and its tokenizer, and takes no device's memory yet.
    virtual std::unique_ptr<PooledModel> open(const OfferedModel &offer) = 0;
};

// Any thread may use it. A thread of its own loads and unloads, so no caller waits for that.
class ModelPool {
public:
    using Clock = std::chrono::steady_clock;
    using Seconds = std::chrono::duration<double>; // of idleness; below 0 for no limit
    using Ticket = uint64_t;

    // Keeps a model loaded for as long as it lives.
    using Lease = std::shared_ptr<const PooledModel>;

    // Gets the model, or else the error that kept it from loading. It must not wait or throw.
    using Handler = std::function<void(Lease model, const std::exception_ptr &error)>;

    struct Limits {
        size_t max_models = SIZE_MAX;
        Seconds keep_alive{-1};
    };

    struct Resident {
        OfferedModel offer;
        Footprint footprint;
        size_t requests = 0;
        std::optional<Seconds> time_left; // until it is unloaded, if nothing uses it
    };

    // Offers whatever the source has. The source must outlive the pool.
    ModelPool(ModelSource &source, Limits limits) : source_(source), limits_(limits) {}

    // Loads this model now, and offers only it, under any name.
    ModelPool(ModelSource &source, Limits limits, OfferedModel offer,
              std::unique_ptr<PooledModel> opened);

    ~ModelPool() { stop(); }

    ModelPool(const ModelPool &) = delete;
    ModelPool &operator=(const ModelPool &) = delete;

    // Starts the pool's thread. The functions are those of RequestQueue::start_thread, for every
    // generator, and `on_failure` is called only where a step has failed.
    void start(std::function<void()> after_events,
               std::function<void(const QueueClosed &)> on_failure);

    // Is set in a pool of one model.
    const std::optional<OfferedModel> &only_model() const { return only_model_; }

    // These three may read files. `open` gives a model that need not be loaded.
    std::vector<OfferedModel> list() const;
    OfferedModel find(const std::string &name) const;
    Lease open(const OfferedModel &offer);

    // Calls the handler once: at once if the model is loaded, and otherwise on the pool's thread.
    // `keep_alive` takes the place of the pool's own for this model.
    Ticket acquire(const OfferedModel &offer, std::optional<Seconds> keep_alive, Handler handler);

    // Drops a handler that is still waiting.
    void cancel(Ticket ticket);

    // Unloads the model as soon as nothing uses it.
    void expire(const std::string &name);

    std::vector<Resident> residents() const;

    // Sums up all models, past and present. It is closed if the pool is, or its only model.
    RequestQueue::Status status() const;

    // Refuses all further requests, and ends those under way with QueueClosed.
    void close();

    // Closes the pool, and waits until no lease is left and its threads have ended.
    void stop();

    // Stops, and unloads every model. Unlike the destructor, it throws what that may throw.
    void unload_all();

private:
    struct Slot {
        OfferedModel offer;
        std::unique_ptr<PooledModel> model;
        Seconds keep_alive;
        Clock::time_point last_use = Clock::now();
        size_t leases = 0;
        bool is_draining = false; // gives no more leases, since another model needs its room
        bool has_failed = false;  // gives none either, and goes as soon as it has none
    };

    struct Waiter {
        Ticket ticket;
        OfferedModel offer;
        std::optional<Seconds> keep_alive;
        Handler handler;
    };

    using Slots = std::list<Slot>;
    using Lock = std::unique_lock<std::mutex>;

    Slots::iterator slot_of(const std::string &name);
    Lease lease(Slot &slot, std::optional<Seconds> keep_alive);
    void start_steps(Slot &slot);
    void work();
    bool unload_expired(Lock &lock);
    void serve_first_waiter(Lock &lock);
    bool make_room(const PooledModel &model, const std::string &name, Lock &lock);
    void unload(Slots::iterator slot, Lock &lock);
    void answer(const std::string &name, const std::exception_ptr &error, Lock &lock);

    ModelSource &source_;
    const Limits limits_;
    const std::optional<OfferedModel> only_model_;
    std::function<void()> after_events_;
    std::function<void(const QueueClosed &)> on_failure_;

    mutable std::mutex mutex_; // guards what follows
    std::condition_variable changed_;
    Slots slots_;
    std::deque<Waiter> waiters_;
    Ticket next_ticket_ = 1;
    Scheduler::Load past_load_; // of the models that were unloaded
    std::exception_ptr closed_;

    std::thread thread_;
};

} // namespace backplane
