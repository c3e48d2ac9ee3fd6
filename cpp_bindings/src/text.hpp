// Formatting of error messages.
#pragma once

#include <sstream>
#include <string>

namespace rfmatch {

// Returns the concatenation of `parts`, each formatted by operator<<.
template <typename... Parts>
std::string join_text(const Parts&... parts) {
    std::ostringstream stream;
    (stream << ... << parts);
    return stream.str();
}

}  // namespace rfmatch
