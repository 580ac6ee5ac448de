// Holds the tokens that a folder names by their role, such as pad_token. A chat template has each
// as a variable.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "json_file.hpp"
#include "metadata.hpp"
#include "tokenizer_pipeline.hpp"

namespace backplane::huggingface {

class SpecialTokens {
public:
    // Takes the roles that an object such as tokenizer_config.json names, in place of earlier ones.
    void read(const JsonNode &roles);

    // Takes the roles that an object names and that nothing has named before.
    void read_defaults(const JsonNode &roles);

    // Gives the roles that neither those nor config.json have named the defaults of the class that
    // `settings` names, as far as they are among the `tokens`.
    void add_class_defaults(const JsonNode &settings, const JsonNode &config,
                            const StringList &tokens);

    // Returns every token that has a role.
    std::vector<std::string_view> texts() const;

    // Sets GGUF's keys for their ids, and a key of our own for what those cannot say. `metadata`
    // must have the vocabulary already.
    void store(const JsonNode &config, const Pipeline &pipeline, Metadata &metadata) const;

private:
    void read_role(const JsonNode &token);

    // A role has one token, a list of them, or none where a file sets it to null.
    std::map<std::string, std::vector<std::string>> by_role_;
};

// The config.json of a multimodal model may keep a setting with the others of its language model.
JsonNode text_setting(const JsonNode &config, std::string_view key);

} // namespace backplane::huggingface
