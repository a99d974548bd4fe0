// Copy a run of a strided array, counted in C order, to or from contiguous staging memory.
//
// ELEMENT is the widest unsigned type that the array's address, strides and item size allow.

struct Work {
  char* array;
  Element* staging;
  uint64 first, count;  // in elements
  uint32 unpack, dimensions;
  struct { int64 length, stride; } axes[WORDS / 2];  // innermost first; strides in bytes
};

extern "C" __global__ void __launch_bounds__(kThreads) strided(const __grid_constant__ Work work) {
  for (uint64 i = uint64(blockIdx.x) * kThreads + threadIdx.x; i < work.count; i += uint64(gridDim.x) * kThreads) {
    uint64 rest = work.first + i;
    char* address = work.array;
    for (uint32 d = 0; d + 1 < work.dimensions; d++) {
      address += int64(rest % work.axes[d].length) * work.axes[d].stride;
      rest /= work.axes[d].length;
    }
    Element* element = (Element*)(address + int64(rest) * work.axes[work.dimensions - 1].stride);
    if (work.unpack) *element = work.staging[i];
    else work.staging[i] = *element;
  }
}
