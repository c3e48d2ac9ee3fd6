// The search for a crop or a template in a much larger image, as in runtime/pipeline/templates.py.
#pragma once

#include "pipeline.hpp"

namespace rfmatch {

// Returns the options with which to extract `image` again to find `crop`, or nothing if there is no need.
std::optional<Options> get_search_options(const Pipeline& pipeline, const Features& crop, const Features& image,
                                          std::size_t match_count);

}  // namespace rfmatch
