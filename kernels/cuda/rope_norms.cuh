// The weights of the norms before a rotation, as a kernel's inputs or else as null pointers.
#pragma once
#include "elements.cuh"

#if WITH_NORM
#define NORM_INPUTS const Element *query_norm, const Element *key_norm,
#else
#define NORM_INPUTS
constexpr Element *query_norm = nullptr, *key_norm = nullptr;
#endif
