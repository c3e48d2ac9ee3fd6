// rfmatch: the same points in two images, in milliseconds. This header includes the whole API.
#pragma once

#include "rfmatch/errors.hpp"
#include "rfmatch/features.hpp"
#include "rfmatch/keyframe_index.hpp"
#include "rfmatch/matcher.hpp"
#include "rfmatch/tracker.hpp"
