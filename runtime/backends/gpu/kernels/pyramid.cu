// The image pyramid. Both kernels run one thread per output pixel.

KERNEL apply_lut(const uint8* gray, const float* lut, int width, int height, float* pyramid) {
    int x = get_thread_x();
    int y = get_thread_y();
    if (x < width && y < height) pyramid[y * width + x] = lut[gray[y * width + x]];
}

// Computes level `level_index` from the previous one. `width` and `height` are those of level 0.
KERNEL downsample_level(float* pyramid, int level_index, int width, int height) {
    PyramidLevel source = get_pyramid_level(level_index - 1, width, height);
    PyramidLevel target = get_next_level(source);
    int x = get_thread_x();
    int y = get_thread_y();
    if (x >= target.width || y >= target.height) return;
    pyramid[target.offset + y * target.width + x] =
        filter_5x5(pyramid + source.offset, PYRAMID_KERNEL, 2 * x, 2 * y, source.width, source.height);
}
