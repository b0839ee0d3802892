// A CUDA device on the host, for tests. It runs a grid's blocks one at a time in a random order,
// and a block's threads as fibers, which change places at every barrier, warp operation and atomic.
// JZCH_EMULATION_SEED and the number of launches so far fix the order. What CUDA leaves undefined
// ends the process with a message.
//
// Under ThreadSanitizer a grid's blocks run at once, each on a new host thread. Only the start and
// the end of the launch order them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulation {

constexpr unsigned kWarpSize = 32;

// Fills memory that nothing may read yet. As a float it is huge, and as an index far out of range.
constexpr int kPoison = 0x7f;

struct Position {
  unsigned thread, block, threads, blocks;
};

bool InKernel();

// Returns the position of the calling thread of a kernel.
const Position& Here();

void RunGrid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

[[noreturn]] void Fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

uint64_t NextSeed();

// Lets other threads of the block run.
void Yield();

void SyncBlock(const char* file, int line);

enum class WarpOp { kSync, kShuffle, kShuffleUp, kShuffleDown, kShuffleXor, kVote };

// Waits for the lanes of `mask`. Returns the value of lane `source`, or for a vote, the lanes whose
// value is not zero.
uint64_t SyncWarp(WarpOp op, unsigned mask, uint64_t value, unsigned source);

// Makes a red zone between two pieces of an arena. It moves the next piece's `start` up, and under
// ASan forbids access from `end` to there. Returns the new start. With a null base it only
// measures.
size_t AfterRedZone(const char* base, size_t end, size_t start);

}  // namespace emulation
