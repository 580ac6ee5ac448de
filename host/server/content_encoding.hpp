// Bodies that arrive compressed.
#pragma once

#include "http_message.hpp"

namespace backplane::server {

// Unpacks the body as its Content-Encoding says. Throws an ApiError for an encoding other than gzip
// and deflate, for damaged data, and for a result that is larger than `max_body_bytes`.
void unpack_body(HttpRequest &request);

} // namespace backplane::server
