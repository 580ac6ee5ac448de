// What the replies of all protocols are made of.
#pragma once

#include "json_writer.hpp"
#include "protocol.hpp"

namespace backplane::server {

// Returns the prefix and 24 random hexadecimal digits.
std::string new_id(std::string_view prefix);

// Appends a server-sent event, whose data is the object that `fill` writes the members of. One with
// a name also has that as its `type`.
void write_event(std::string &out, std::string_view name, const auto &fill) {
    if (!name.empty()) {
        out.append("event: ").append(name).append("\n");
    }
    JsonWriter json(out.append("data: "));
    json.object();
    if (!name.empty()) {
        json.member("type", name);
    }
    fill(json);
    json.end_all();
    out += "\n\n";
}

// Returns whether a limit has ended the answer before the model was done.
inline bool is_cut_short(FinishReason reason) {
    return reason == FinishReason::max_tokens || reason == FinishReason::context_full;
}

// Writes the member `timings`, in llama-server's form.
void write_timings(JsonWriter &json, const Usage &usage);

// Writes one answer as a sequence of blocks: reasoning, text, and a block for each call of a tool.
class BlockWriter : public ReplyWriter {
public:
    void write(size_t answer, Event event, std::string &out) final;

protected:
    struct Block {
        enum class Kind { reasoning, text, call, custom_call };

        Kind kind = Kind::text;
        std::string text; // so far; a call's arguments or input
        std::string tool;
        std::string call_id;
        bool is_cut_short = false;
    };

    BlockWriter(bool streams, std::string_view call_id_prefix)
        : streams_(streams), call_id_prefix_(call_id_prefix) {}

    // Only a stream gets these calls, and they concern the last of the blocks.
    virtual void begin_block(std::string &out) = 0;
    virtual void extend_block(std::string_view piece, std::string &out) = 0;
    virtual void end_block(std::string &out) = 0;

    // Returns a call's arguments, or an empty object in place of what a limit has cut short.
    static RawJson whole_arguments(const Block &call);

    bool streams() const { return streams_; }
    const std::vector<Block> &blocks() const { return blocks_; }
    const Finished &finished() const { return finished_; } // is set once the answer has ended

private:
    void add(const ReplyText &text, std::string &out);
    void begin(Block block, std::string &out);
    void extend(std::string_view piece, std::string &out);

    bool streams_;
    std::string_view call_id_prefix_;
    std::vector<Block> blocks_;
    Finished finished_;
};

} // namespace backplane::server
