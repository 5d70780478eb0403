// Attention and its gradient on tensor cores, by the method of FlashAttention-2 (Dao, 2023).
//
// Each warp keeps 16 rows of its own in registers, while tiles of 64 other rows stream through
// shared memory. attention.py defines the sizes and operands, and which kernel is wanted.

typedef unsigned short Half;
typedef unsigned Word;  // Two halves.

#define UNROLL _Pragma("unroll")
#define FUNCTION __device__ __forceinline__
#define NOTHING __uint_as_float(0xff800000u)

constexpr int PANELS = (DEPTH + 63) / 64;  // Of 64 by 64 halves. What is beyond DEPTH is zeros.
constexpr int SLICES = (DEPTH + 15) / 16;
constexpr int PANEL_BYTES = 8192, TILE_BYTES = PANELS * PANEL_BYTES, STAGE_BYTES = 2 * TILE_BYTES;
constexpr int ROWS = THREADS / 2;  // Of a block.
constexpr int SEEN = CAUSAL && QUERIES < KEYS ? QUERIES : KEYS;  // The keys that any query sees.
constexpr int PADDED = (QUERIES + 63) / 64 * 64;
constexpr float RATE = SCALE * 1.4426950408889634f;  // From a product to a power of two.

typedef float Block[32];  // A thread's part of 16 by 64: element i is at `down(i)`, `across(i)`.
FUNCTION int own_row(int first, int half) { return first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + half * 8; }
FUNCTION constexpr int down(int i) { return i / 2 % 2; }
FUNCTION int across(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

FUNCTION Word pack(float low, float high) {
  Word word;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

FUNCTION float widen(Half bits) {
  if (BFLOAT) return __uint_as_float((Word)bits << 16);
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

FUNCTION float power(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Over the four threads that share a row.
FUNCTION float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

FUNCTION float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// One head's rows of an operand. Rows from `count` on read as zeros.
template <int stride, int count> struct Rows {
  const Half* start;

  FUNCTION float at(int row, int column) const { return widen(start[row * stride + column]); }

  FUNCTION void to_registers(Word (&words)[SLICES * 4], int first) const {
    UNROLL for (int i = 0; i < SLICES * 4; i++) {
      const int row = own_row(first, i % 2), column = i / 2 * 8 + threadIdx.x % 4 * 2;
      words[i] = row < count && i / 2 * 8 < DEPTH ? *(const Word*)(start + row * stride + column) : 0;
    }
  }

  // A row of a panel is eight pieces of 16 bytes, which each row permutes to spread the banks.
  FUNCTION void to_shared(Word tile, int first) const {
    const int top = threadIdx.x / 8, piece = threadIdx.x % 8;
    const Half* source = start + (first + top) * stride + piece * 8;
    UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int r = 0; r < 64; r += THREADS / 8) {
      const bool inside = (count % 64 == 0 || first + top + r < count) && (DEPTH % 64 == 0 || p * 64 + piece * 8 < DEPTH);
      const Word target = tile + p * PANEL_BYTES + (top + r) * 128 + (piece ^ top % 8) * 16;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :: "r"(target), "l"(inside ? source + r * stride + p * 64 : start), "r"(inside ? 16 : 0) : "memory");
    }
  }
};

FUNCTION void store(Half* rows, int count, int first, const Block (&sums)[PANELS], const float (&factor)[2]) {
  UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int i = 0; i < 32; i += 2) {
    const int row = own_row(first, down(i));
    const Word word = pack(sums[p][i] * factor[down(i)], sums[p][i + 1] * factor[down(i)]);
    if (row < count && p * 64 + i / 4 * 8 < DEPTH) *(Word*)(rows + row * DEPTH + p * 64 + across(i)) = word;
  }
}

FUNCTION void narrow(Word (&words)[16], const Block& block) {
  UNROLL for (int i = 0; i < 16; i++) words[i] = pack(block[2 * i], block[2 * i + 1]);
}

// Two products, which `begin` and `finish` must stand around. `dots` sets a block to the own rows
// times the tile's transpose, and `add_mixed` adds weights times the tile to the sums.
#if WGMMA
#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

template <int turned> FUNCTION void multiply(Block& d, const Word* a, Word address, bool add) {
  // Groups of eight rows lie 1024 bytes apart, with the permutation that is called 128-byte swizzle.
  const unsigned long long matrix = 0x4000004000400000ull | (address >> 4 & 0x3fff);
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
               "%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, add, 1, 1, %38; }"
               : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(matrix), "r"((int)add), "n"(turned));
}

// The compiler does not know that these registers are in use until the wait.
template <int n> FUNCTION void hold(float (&x)[n]) { UNROLL for (int i = 0; i < n; i++) asm volatile("" : "+f"(x[i]) :: "memory"); }
template <int n> FUNCTION void hold(Word (&x)[n]) { UNROLL for (int i = 0; i < n; i++) asm volatile("" : "+r"(x[i]) :: "memory"); }
FUNCTION void hold(Block (&x)[PANELS]) { UNROLL for (int p = 0; p < PANELS; p++) hold(x[p]); }

template <class... T> FUNCTION void begin(T&... registers) {
  (hold(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <class... T> FUNCTION void finish(T&... registers) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (hold(registers), ...);
}

FUNCTION void dots(Block& block, const Word (&own)[SLICES * 4], Word tile) {
  UNROLL for (int s = 0; s < SLICES; s++) multiply<0>(block, own + 4 * s, tile + s / 4 * PANEL_BYTES + s % 4 * 32, s > 0);
}

FUNCTION void add_mixed(Block (&sums)[PANELS], const Word (&weights)[16], Word tile) {
  UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int s = 0; s < 4; s++)
    multiply<1>(sums[p], weights + 4 * s, tile + p * PANEL_BYTES + s * 2048, true);
}
#else
template <class... T> FUNCTION void begin(T&...) {}
template <class... T> FUNCTION void finish(T&...) {}

// Adds to 16 columns of a block, from the four matrices of 8 by 8 whose rows the lanes point at.
template <bool turned> FUNCTION void multiply(float* d, const Word* a, Word panel, int row, int piece) {
  const Word address = panel + row * 128 + (piece ^ row % 8) * 16;
  Word b[4];
  if (turned) asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address) : "memory");
  else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address) : "memory");
  UNROLL for (int i = 0; i < 2; i++)
    asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[4 * i]), "+f"(d[4 * i + 1]), "+f"(d[4 * i + 2]), "+f"(d[4 * i + 3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
}

FUNCTION void dots(Block& block, const Word (&own)[SLICES * 4], Word tile) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < 32; i++) block[i] = 0;
  UNROLL for (int s = 0; s < SLICES; s++) UNROLL for (int j = 0; j < 4; j++)
    multiply<false>(block + 8 * j, own + 4 * s, tile + s / 4 * PANEL_BYTES, j * 16 + lane / 16 * 8 + lane % 8, s % 4 * 2 + lane / 8 % 2);
}

FUNCTION void add_mixed(Block (&sums)[PANELS], const Word (&weights)[16], Word tile) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int s = 0; s < 4; s++) UNROLL for (int j = 0; j < SLICES; j++)
    multiply<true>(sums[j / 4] + j % 4 * 8, weights + 4 * s, tile + j / 4 * PANEL_BYTES, s * 16 + lane % 16, j % 4 * 2 + lane / 16);
}
#endif

// For each 64 rows from `first` to `end`: `fetch(stage, row)` ahead of time, then `visit` the same.
extern __shared__ __align__(16) char memory[];
FUNCTION Word tiles() { return ((Word)__cvta_generic_to_shared(memory) + 1023) & ~1023u; }

template <class Fetch, class Visit> FUNCTION void stream(int first, int end, Fetch fetch, Visit visit) {
  UNROLL for (int stage = 0; stage < STAGES - 1; stage++) {
    if (first + 64 * stage < end) fetch(stage, first + 64 * stage);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }
  _Pragma("unroll 1") for (int row = first, stage = 0; row < end; row += 64, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
#if WGMMA
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
    if (row + 64 * (STAGES - 1) < end) fetch(stage ? stage - 1 : STAGES - 1, row + 64 * (STAGES - 1));
    asm volatile("cp.async.commit_group;" ::: "memory");
    visit(stage, row);
  }
}

FUNCTION bool sees(int query, int key) { return key < SEEN && (!CAUSAL || key <= query); }

// The first row of the 64 that multiply together, as a value that is known to be uniform.
FUNCTION int team_row(int first) { return first + __shfl_sync(~0u, threadIdx.x / 128 * 64, 0); }

// The running softmax of a thread's two rows, in powers of two.
struct Softmax {
  float top[2] = {NOTHING, NOTHING}, total[2] = {0, 0};

  // Turns products into weights, and brings the sums so far to the same scale.
  FUNCTION void weigh(Block& block, Block (&sums)[PANELS]) {
    float peak[2] = {top[0], top[1]}, shift[2], fade[2];
    UNROLL for (int i = 0; i < 32; i++) peak[down(i)] = fmaxf(peak[down(i)], block[i]);
    UNROLL for (int r = 0; r < 2; r++) {
      peak[r] = row_max(peak[r]);
      shift[r] = peak[r] == NOTHING ? 0 : peak[r] * RATE;
      fade[r] = peak[r] == NOTHING ? 1 : power((top[r] - peak[r]) * RATE);
      top[r] = peak[r];
      total[r] *= fade[r];
    }
    UNROLL for (int i = 0; i < 32; i++) total[down(i)] += block[i] = power(fmaf(block[i], RATE, -shift[down(i)]));
    UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int i = 0; i < 32; i++) sums[p][i] *= fade[down(i)];
  }

  FUNCTION void close(float (&factor)[2], float scale) {
    UNROLL for (int r = 0; r < 2; r++) total[r] = row_sum(total[r]), factor[r] = total[r] == 0 ? 0 : scale / total[r];
  }
};

// Under a causal mask the last queries have the most to do, so they start first.
FUNCTION int first_query() { return ((QUERIES + ROWS - 1) / ROWS - 1 - blockIdx.x / HEADS) * ROWS; }
FUNCTION int keys_end(int rows_end) { return CAUSAL ? min(rows_end, SEEN) : SEEN; }
FUNCTION bool is_ragged(int team, int key) { return (CAUSAL && key >= team) || (SEEN % 64 && key + 64 > SEEN); }

#define OPERANDS \
  const int head = blockIdx.x % HEADS; \
  const Rows<QUERY_STRIDE, QUERIES> queries{query + QUERY_START}; \
  const Rows<KEY_STRIDE, SEEN> keys{key + KEY_START}; \
  const Rows<VALUE_STRIDE, SEEN> values{value + VALUE_START};

#if defined(FORWARD)
// A weight of 0 times a masked value that is not finite gives NaN, and so does a huge score once
// it is rounded. So a row that is not finite is made again, by the four threads that hold it.
template <class Q, class K, class V> __device__ __noinline__ void redo(Q queries, K keys, V values, int row, Half* target) {
  float sums[DEPTH / 4] = {}, top = NOTHING, total = 0;
  const int first = threadIdx.x % 4 * (DEPTH / 4);
  _Pragma("unroll 1") for (int j = 0; j < keys_end(row + 1); j++) {
    float score = 0;
    _Pragma("unroll 1") for (int d = 0; d < DEPTH; d++) score = fmaf(queries.at(row, d), keys.at(j, d), score);
    if (score == NOTHING) continue;
    const float peak = fmaxf(top, score), fade = expf((top - peak) * SCALE), weight = expf((score - peak) * SCALE);
    _Pragma("unroll 1") for (int d = 0; d < DEPTH / 4; d++) sums[d] = fmaf(weight, values.at(j, first + d), sums[d] * fade);
    top = peak, total = total * fade + weight;
    if (total != total) break;
  }
  _Pragma("unroll 1") for (int d = 0; d < DEPTH / 4; d++) target[first + d] = pack(total == 0 ? 0 : sums[d] / total, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
NAME(const Half* query, const Half* key, const Half* value, Half* result) {
  ENTER
  OPERANDS
  const int first = first_query(), team = team_row(first);
  Word own[SLICES * 4], weights[16];
  Block sums[PANELS] = {}, block = {};
  Softmax softmax;
  queries.to_registers(own, first);
  stream(0, keys_end(first + ROWS), [&](int stage, int row) {
    keys.to_shared(tiles() + stage * STAGE_BYTES, row);
    values.to_shared(tiles() + stage * STAGE_BYTES + TILE_BYTES, row);
  }, [&](int stage, int row) {
    if (CAUSAL && row > team) return;
    begin(block, own);
    dots(block, own, tiles() + stage * STAGE_BYTES);
    finish(block);
    if (is_ragged(team, row)) {
      UNROLL for (int i = 0; i < 32; i++) if (!sees(own_row(first, down(i)), row + across(i))) block[i] = NOTHING;
    }
    softmax.weigh(block, sums);
    narrow(weights, block);
    begin(sums, weights);
    add_mixed(sums, weights, tiles() + stage * STAGE_BYTES + TILE_BYTES);
    finish(sums, weights);
  });
  float factor[2], check[2];
  softmax.close(factor, 1);
  result += head * QUERIES * DEPTH;
  store(result, QUERIES, first, sums, factor);
  // From here on the rounding of a score's product with RATE would show in the weights.
  UNROLL for (int r = 0; r < 2; r++) check[r] = fabsf(softmax.top[r]) * RATE < 0x1p24f ? 0 : NOTHING;
  UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int i = 0; i < 32; i++) check[down(i)] = fmaf(sums[p][i], 0, check[down(i)]);
  UNROLL for (int r = 0; r < 2; r++) {
    const int row = own_row(first, r);
    const bool wrong = row_sum(check[r]) != 0;
    __syncwarp();
    if (wrong && row < QUERIES) redo(queries, keys, values, row, result + row * DEPTH);
  }
}

#elif defined(OF_QUERIES)
// It works the softmax out again, and leaves two figures for each query: the logarithm of the
// weights' divisor, and the result's product with its gradient.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
NAME(const Half* grad, const Half* query, const Half* key, const Half* value, const Half* result, Half* of_query, float2* figures) {
  ENTER
  OPERANDS
  const int first = first_query(), team = team_row(first);
  Word own[SLICES * 4], pull[SLICES * 4], weights[16];
  Block sums[PANELS] = {}, block = {}, pulls = {};
  Softmax softmax;
  float mean[2] = {0, 0};
  Rows<RESULT_STRIDE, QUERIES>{result + RESULT_START}.to_registers(own, first);
  Rows<GRAD_STRIDE, QUERIES>{grad + GRAD_START}.to_registers(pull, first);
  UNROLL for (int i = 0; i < SLICES * 4; i++) mean[i % 2] += widen(own[i]) * widen(pull[i]) + widen(own[i] >> 16) * widen(pull[i] >> 16);
  UNROLL for (int r = 0; r < 2; r++) mean[r] = row_sum(mean[r]);
  queries.to_registers(own, first);
  stream(0, keys_end(first + ROWS), [&](int stage, int row) {
    keys.to_shared(tiles() + stage * STAGE_BYTES, row);
    values.to_shared(tiles() + stage * STAGE_BYTES + TILE_BYTES, row);
  }, [&](int stage, int row) {
    if (CAUSAL && row > team) return;
    begin(block, pulls, own, pull);
    dots(block, own, tiles() + stage * STAGE_BYTES);
    dots(pulls, pull, tiles() + stage * STAGE_BYTES + TILE_BYTES);
    finish(block, pulls);
    if (is_ragged(team, row)) {
      UNROLL for (int i = 0; i < 32; i++) if (!sees(own_row(first, down(i)), row + across(i))) block[i] = NOTHING, pulls[i] = mean[down(i)];
    }
    softmax.weigh(block, sums);
    UNROLL for (int i = 0; i < 32; i++) block[i] *= pulls[i] - mean[down(i)];
    narrow(weights, block);
    begin(sums, weights);
    add_mixed(sums, weights, tiles() + stage * STAGE_BYTES);
    finish(sums, weights);
  });
  float factor[2];
  softmax.close(factor, SCALE);
  store(of_query + head * QUERIES * DEPTH, QUERIES, first, sums, factor);
  UNROLL for (int r = 0; r < 2; r++) {
    const int row = own_row(first, r);
    const float level = row >= QUERIES || softmax.total[r] == 0 ? -NOTHING : fmaf(softmax.top[r], RATE, log2f(softmax.total[r]));
    if (threadIdx.x % 4 == 0 && row < PADDED) figures[head * PADDED + row] = make_float2(level, mean[r]);
  }
}

#elif defined(OF_KEYS)
// Here the own rows are keys, so every block is the transpose of the other kernels'.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
NAME(const Half* grad, const Half* query, const Half* key, const Half* value, const float2* figures, Half* of_key, Half* of_value) {
  ENTER
  OPERANDS
  const Rows<GRAD_STRIDE, QUERIES> grads{grad + GRAD_START};
  const int first = blockIdx.x / HEADS * ROWS, team = team_row(first);
  const Word lines = tiles() + STAGES * STAGE_BYTES;  // Of 64 queries' figures for each stage.
  Word own_keys[SLICES * 4], own_values[SLICES * 4], weights[16], slopes[16];
  Block key_sums[PANELS] = {}, value_sums[PANELS] = {}, block = {}, pulls = {};
  keys.to_registers(own_keys, first);
  values.to_registers(own_values, first);
  stream(CAUSAL ? first : 0, QUERIES, [&](int stage, int row) {
    queries.to_shared(tiles() + stage * STAGE_BYTES, row);
    grads.to_shared(tiles() + stage * STAGE_BYTES + TILE_BYTES, row);
    if (threadIdx.x < 32)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   :: "r"(lines + stage * 512 + threadIdx.x * 16), "l"(figures + head * PADDED + row + threadIdx.x * 2) : "memory");
  }, [&](int stage, int row) {
    if (CAUSAL && row < team) return;
    begin(block, pulls, own_keys, own_values);
    dots(block, own_keys, tiles() + stage * STAGE_BYTES);
    dots(pulls, own_values, tiles() + stage * STAGE_BYTES + TILE_BYTES);
    finish(block, pulls);
    const float4* line = (const float4*)__cvta_shared_to_generic(lines + stage * 512);
    UNROLL for (int i = 0; i < 32; i++) {
      const float4 two = line[across(i) / 2];
      block[i] = power(fmaf(block[i], RATE, -(i % 2 ? two.z : two.x)));
      pulls[i] = block[i] * (pulls[i] - (i % 2 ? two.w : two.y));
    }
    if ((CAUSAL && row == team) || (QUERIES % 64 && row + 64 > QUERIES)) {
      UNROLL for (int i = 0; i < 32; i++)
        if (row + across(i) >= QUERIES || !sees(row + across(i), own_row(first, down(i)))) block[i] = pulls[i] = 0;
    }
    narrow(weights, block);
    narrow(slopes, pulls);
    begin(key_sums, value_sums, weights, slopes);
    add_mixed(value_sums, weights, tiles() + stage * STAGE_BYTES + TILE_BYTES);
    add_mixed(key_sums, slopes, tiles() + stage * STAGE_BYTES);
    finish(key_sums, value_sums, weights, slopes);
  });
  store(of_key + head * KEYS * DEPTH, KEYS, first, key_sums, {SCALE, SCALE});
  store(of_value + head * KEYS * DEPTH, KEYS, first, value_sums, {1, 1});
}
#endif
