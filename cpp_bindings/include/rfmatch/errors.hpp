// The exceptions of the library. Each message is one line that names the cause.
#pragma once

#include <stdexcept>

namespace rfmatch {

struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// An image, a mask, an option or a file is invalid.
struct InputError : Error {
    using Error::Error;
};

// A bundle is missing or corrupt, or features come from different models.
struct ModelError : Error {
    using Error::Error;
};

// A backend or a precision cannot run on this machine or in this build.
struct BackendError : Error {
    using Error::Error;
};

}  // namespace rfmatch
