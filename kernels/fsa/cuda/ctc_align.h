// CTC alignment on CUDA: the scratch of a wave of sequences, and the launches.
#pragma once

#include "kernels/core/cuda/launch.h"
#include "kernels/fsa/align.h"

namespace nops::cuda {

struct AlignSequence {
  int32_t status, length, target_len, has_gaps;
};

// Each array has one part for each member of the wave.
struct AlignWave {
  int64_t first_sequence = 0;
  int64_t members = 0;
  align::Tape tape;
  AlignSequence* sequences = nullptr;
  double* values = nullptr;        // the tape's
  align::Frame* frames = nullptr;  // [T]
  int32_t* path = nullptr;         // [T]
};

// Returns the tiles of the forward sweep.
int64_t align_wave(const Device& device, const FsaParams& params, const AlignWave& wave,
                   cudaStream_t stream);

}  // namespace nops::cuda
