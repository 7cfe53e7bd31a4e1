// The signature tables of the automaton operations. The second Use is the gradient entry point's.
#pragma once

#include "src/core/signature.h"

namespace nops::signatures {

// clang-format off
#define NOPS_BOUNDS                                                      \
    {F(fsa.bounds.sequences),   NOPS_ARGUMENT_INT64, kIn},               \
    {F(fsa.bounds.edges),       NOPS_ARGUMENT_INT64, kIn, nullptr, "E"}, \
    {F(fsa.bounds.labels),      NOPS_ARGUMENT_INT64, kIn},               \
    {F(fsa.bounds.states_each), NOPS_ARGUMENT_INT64, kIn},               \
    {F(fsa.bounds.edges_each),  NOPS_ARGUMENT_INT64, kIn}

#define F(field) NOPS_FIELD(nops_full_sum_args, field)
inline constexpr Argument kFullSumTensors[] = {
    {F(scores),     kAnyFloat, "T, B, D", {kIn,          kIn},          kDenseRows, kScores},
    {F(lengths),    kInt,      "B",       {kOptionalIn,  kOptionalIn}},
    {F(fsa.buffer), kByte,     "?",       {kIn,          kIn},          kBuffer},
    {F(weights),    kFloat,    "E",       {kOptionalIn,  kOptionalIn},  kStrided, kCosts},
    {F(loss),       kFloat,    "B",       {kOut,         kOut},         kStrided, kCosts},
    {F(status),     kInt,      "B",       {kOptionalOut, kOptionalOut}},
    {F(d_loss),     kFloat,    "B",       {kUnused,      kOptionalIn}},
    {F(d_scores),   kAnyFloat, "T, B, D", {kUnused,      kOptionalOut}, kDenseRows},
    {F(d_weights),  kFloat,    "E",       {kUnused,      kOptionalOut}},
    {F(posteriors), kFloat,    "T, B, D", {kUnused,      kOptionalOut}, kDenseRows},
    {F(scratch),    kByte,     "?",       {kOptionalOut, kOptionalOut}, kBuffer},
};
inline constexpr Option kFullSumOptions[] = {NOPS_KIND, NOPS_BOUNDS, NOPS_STREAM};
inline constexpr Tables kFullSum = {kFullSumTensors, kFullSumOptions};
#undef F

#define F(field) NOPS_FIELD(nops_ctc_loss_args, field)
inline constexpr Argument kCtcLossTensors[] = {
    {F(scores),      kAnyFloat, "T, B, D", {kIn,          kIn},          kDenseRows, kScores},
    {F(lengths),     kInt,      "B",       {kOptionalIn,  kOptionalIn}},
    {F(targets),     kInt,      "B, L",    {kIn,          kIn}},
    {F(target_lens), kInt,      "B",       {kOptionalIn,  kOptionalIn}},
    {F(loss),        kFloat,    "B",       {kOut,         kOut},         kStrided, kCosts},
    {F(status),      kInt,      "B",       {kOptionalOut, kOptionalOut}},
    {F(d_loss),      kFloat,    "B",       {kUnused,      kOptionalIn}},
    {F(d_scores),    kAnyFloat, "T, B, D", {kUnused,      kOptionalOut}, kDenseRows},
    {F(posteriors),  kFloat,    "T, B, D", {kUnused,      kOptionalOut}, kDenseRows},
    {F(scratch),     kByte,     "?",       {kOptionalOut, kOptionalOut}, kBuffer},
};
inline constexpr Option kCtcLossOptions[] = {
    NOPS_KIND, {F(blank), NOPS_ARGUMENT_INT32}, {F(no_label_loop), NOPS_ARGUMENT_FLAG}, NOPS_STREAM};
inline constexpr Tables kCtcLoss = {kCtcLossTensors, kCtcLossOptions};
#undef F

#define F(field) NOPS_FIELD(nops_fast_baum_welch_args, field)
inline constexpr Argument kBaumWelchTensors[] = {
    {F(am_scores),  kAnyFloat, "T, B, D", {kIn},          kDenseRows, kCosts},
    {F(float_idx),  kAnyDtype, "T, B",    {kOptionalIn}},
    {F(fsa.buffer), kByte,     "?",       {kIn},          kBuffer},
    {F(weights),    kFloat,    "E",       {kOptionalIn},  kStrided,   kCosts},
    {F(fwdbwd),     kFloat,    "T, B, D", {kOut},         kDenseRows, kCosts},
    {F(obs_scores), kFloat,    "T, B",    {kOptionalOut}},
    {F(status),     kInt,      "B",       {kOptionalOut}},
    {F(scratch),    kByte,     "?",       {kOptionalOut}, kBuffer},
};
inline constexpr Option kBaumWelchOptions[] = {NOPS_BOUNDS, NOPS_STREAM};
inline constexpr Tables kBaumWelch = {kBaumWelchTensors, kBaumWelchOptions};
#undef F

#define F(field) NOPS_FIELD(nops_viterbi_args, field)
inline constexpr Argument kViterbiTensors[] = {
    {F(scores),     kAnyFloat, "T, B, D", {kIn},          kDenseRows, kScores},
    {F(lengths),    kInt,      "B",       {kOptionalIn}},
    {F(fsa.buffer), kByte,     "?",       {kIn},          kBuffer},
    {F(weights),    kFloat,    "E",       {kOptionalIn},  kStrided, kCosts},
    {F(labels),     kInt,      "T, B",    {kOptionalOut}},
    {F(edges),      kInt,      "T, B",    {kOptionalOut}},
    {F(cost),       kFloat,    "B",       {kOut},         kStrided, kCosts},
    {F(status),     kInt,      "B",       {kOptionalOut}},
    {F(scratch),    kByte,     "?",       {kOptionalOut}, kBuffer},
};
inline constexpr Option kViterbiOptions[] = {NOPS_KIND, NOPS_BOUNDS, NOPS_STREAM};
inline constexpr Tables kViterbi = {kViterbiTensors, kViterbiOptions};
#undef F

#define F(field) NOPS_FIELD(nops_ctc_align_args, field)
inline constexpr Argument kCtcAlignTensors[] = {
    {F(scores),      kAnyFloat, "T, B, D", {kIn},          kDenseRows, kScores},
    {F(lengths),     kInt,      "B",       {kOptionalIn}},
    {F(targets),     kInt,      "B, L",    {kIn}},
    {F(target_lens), kInt,      "B",       {kOptionalIn}},
    {F(gaps),        kAnyDtype, "B, L+1",  {kOptionalIn}},
    {F(labels),      kInt,      "T, B",    {kOptionalOut}},
    {F(positions),   kInt,      "T, B",    {kOptionalOut}},
    {F(frame_costs), kFloat,    "T, B",    {kOptionalOut}},
    {F(in_gap),      kByte,     "T, B",    {kOptionalOut}},
    {F(spans),       kInt,      "B, L, 2", {kOptionalOut}},
    {F(cost),        kFloat,    "B",       {kOut},         kStrided, kCosts},
    {F(status),      kInt,      "B",       {kOptionalOut}},
    {F(scratch),     kByte,     "?",       {kOptionalOut}, kBuffer},
};
inline constexpr Option kCtcAlignOptions[] = {
    NOPS_KIND, {F(blank), NOPS_ARGUMENT_INT32}, {F(gap_penalty), NOPS_ARGUMENT_FLOAT}, NOPS_STREAM};
inline constexpr Tables kCtcAlign = {kCtcAlignTensors, kCtcAlignOptions};
#undef F

#define F(field) NOPS_FIELD(nops_scale_gradient_args, field)
inline constexpr Argument kScaleTensors[] = {
    {F(unscaled), kFloat, "T, B, D", {kIn},  kDenseRows},
    {F(d_loss),   kFloat, "B",       {kIn}},
    {F(d_scores), kFloat, "T, B, D", {kOut}, kDenseRows, kFinite, "unscaled"},
};
inline constexpr Option kScaleOptions[] = {NOPS_STREAM};
inline constexpr Tables kScale = {kScaleTensors, kScaleOptions};
#undef F
#undef NOPS_BOUNDS
// clang-format on

}  // namespace nops::signatures
