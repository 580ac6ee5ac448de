#include "content.hpp"

#include <map>

#include <fmt/core.h>

#include "base64.hpp"

namespace backplane::server {
namespace {

const std::string &read_text_part(Field &part) {
    // These are the parts that are text in any protocol, each with the member that holds it.
    static const std::map<std::string, const char *> text_keys = {{"text", "text"},
                                                                  {"input_text", "text"},
                                                                  {"output_text", "text"},
                                                                  {"reasoning_text", "text"},
                                                                  {"summary_text", "text"},
                                                                  {"refusal", "refusal"},
                                                                  {"tool_reference", "tool_name"}};
    const Field type = part.require("type");
    const auto found = text_keys.find(type.text());
    if (found == text_keys.end()) {
        type.refuse(
            fmt::format(
                "is '{:.40}', and only text and the images of users and tools are supported",
                type.text()),
            "unsupported_value");
    }
    return part.require(found->second).text();
}

ChatImage read_base64_image(const Field &field, std::string_view text) {
    std::optional<std::string> file = from_base64(text);
    if (!file) {
        field.refuse("is not base64; send the bytes of the image's file in that form",
                     "invalid_value");
    }
    return {.file = std::make_shared<const std::string>(*std::move(file)), .name = field.path()};
}

// The server fetches no address and opens no path, since a client could reach through it what is
// not the client's. The type that a URL declares is often wrong, so the file's own bytes decide.
ChatImage read_image_url(const Field &field) {
    const std::string_view url = field.text();
    const size_t comma = url.find(',');
    if (!url.starts_with("data:") || comma == std::string_view::npos ||
        !url.substr(0, comma).ends_with(";base64")) {
        field.refuse(
            "is no URL of the form data:image/png;base64,...; the server fetches no address "
            "and opens no path, so send the image itself",
            "invalid_image_url");
    }
    return read_base64_image(field, url.substr(comma + 1));
}

std::optional<ChatImage> read_image_part(Field &part) {
    const std::string &type = part.require("type").text();
    if (type == "image_url" || type == "input_image") {
        if (const auto file = part.find("file_id")) {
            file->refuse_as_unsupported();
        }
        Field url = part.require("image_url");
        return read_image_url(url.json().is_object() ? url.require("url") : url);
    }
    if (type != "image") {
        return std::nullopt;
    }
    Field source = part.require("source");
    if (source.require("type").one_of({"base64", "url"}) == 1) {
        return read_image_url(source.require("url"));
    }
    const Field data = source.require("data");
    return read_base64_image(data, data.text());
}

} // namespace

void append_part(std::string &text, std::string_view part) {
    text.append(text.empty() || part.empty() ? "" : "\n").append(part);
}

void join_part(std::optional<std::string> &text, std::string_view part) {
    (text ? text->append("\n") : text.emplace()).append(part);
}

std::string read_text(const Field &content) {
    if (!content.json().is_array()) {
        return content.text();
    }
    std::optional<std::string> text;
    for (Field &part : content.elements(max_messages)) {
        join_part(text, read_text_part(part));
    }
    return std::move(text).value_or("");
}

void MessageParts::add(Field &part) {
    std::optional<ChatImage> image =
        message_.role == "assistant" ? std::nullopt : read_image_part(part);
    const bool is_image = image.has_value();
    if (is_image) {
        image->offset = message_.content.size();
        message_.images.push_back(*std::move(image));
    } else {
        message_.content.append(follows_text_ ? "\n" : "").append(read_text_part(part));
    }
    follows_text_ = !is_image;
}

ChatMessage with_content(ChatMessage message, const Field &content) {
    if (!content.json().is_array()) {
        message.content += content.text();
        return message;
    }
    MessageParts parts(std::move(message));
    for (Field &part : content.elements(max_messages)) {
        parts.add(part);
    }
    return parts.finish();
}

void read_ollama_images(Field &owner, ChatMessage &message) {
    std::vector<ChatImage> images;
    if (const auto files = owner.find("images")) {
        for (const Field &file : files->elements(max_messages)) {
            images.push_back(file.text().starts_with("data:")
                                 ? read_image_url(file)
                                 : read_base64_image(file, file.text()));
        }
    }
    message.images.insert(message.images.begin(), images.begin(), images.end());
}

} // namespace backplane::server
