// FlashAttention-2 (Dao, 2023) on tensor cores: the forward pass and the two backward kernels.
//
// Each warp keeps 16 rows of one operand in registers, while tiles of 64 rows of the others stream
// through shared memory. _attention.py defines the macros for the sizes and the operands, and one
// of FORWARD, GRAD_QUERIES and GRAD_KEYS to select the kernel.

typedef unsigned short Half;
typedef unsigned Word;  // Two fp16 or bf16 numbers.

#define UNROLL _Pragma("unroll")
#define FUNCTION __device__ __forceinline__
#define NEG_INF __uint_as_float(0xff800000u)

constexpr int PANELS = (DEPTH + 63) / 64;  // A panel is 64 by 64 elements, zero-padded beyond DEPTH.
constexpr int SLICES = (DEPTH + 15) / 16;  // The MMA instructions along the head dimension.
constexpr int PANEL_BYTES = 8192, TILE_BYTES = PANELS * PANEL_BYTES, STAGE_BYTES = 2 * TILE_BYTES;
constexpr int ROWS = THREADS / 2;  // The rows that one thread block owns.
constexpr int VISIBLE_KEYS = CAUSAL && QUERIES < KEYS ? QUERIES : KEYS;  // The keys that some query attends to.
constexpr int PADDED = (QUERIES + 63) / 64 * 64;
constexpr float SCALE_LOG2 = SCALE * 1.4426950408889634f;  // Turns a dot product into an exponent of 2.

// A thread's share of a 16 by 64 accumulator. Element i is in the first or second of the thread's
// two rows, as `row_of(i)` says, and in column `column_of(i)`.
typedef float Block[32];
FUNCTION int own_row(int first, int half) { return first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + half * 8; }
FUNCTION constexpr int row_of(int i) { return i / 2 % 2; }
FUNCTION int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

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

FUNCTION float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// All-reduce over the four threads that share a row.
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

  // A panel's row is eight chunks of 16 bytes, which are swizzled to avoid bank conflicts.
  FUNCTION void to_shared(Word tile, int first) const {
    const int first_row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const Half* source = start + (first + first_row) * stride + chunk * 8;
    UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int r = 0; r < 64; r += THREADS / 8) {
      const bool inside = (count % 64 == 0 || first + first_row + r < count) && (DEPTH % 64 == 0 || p * 64 + chunk * 8 < DEPTH);
      const Word target = tile + p * PANEL_BYTES + (first_row + r) * 128 + (chunk ^ first_row % 8) * 16;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :: "r"(target), "l"(inside ? source + r * stride + p * 64 : start), "r"(inside ? 16 : 0) : "memory");
    }
  }
};

FUNCTION void store(Half* rows, int count, int first, const Block (&sums)[PANELS], const float (&factor)[2]) {
  UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int i = 0; i < 32; i += 2) {
    const int row = own_row(first, row_of(i));
    const Word word = pack(sums[p][i] * factor[row_of(i)], sums[p][i + 1] * factor[row_of(i)]);
    if (row < count && p * 64 + i / 4 * 8 < DEPTH) *(Word*)(rows + row * DEPTH + p * 64 + column_of(i)) = word;
  }
}

FUNCTION void pack_block(Word (&words)[16], const Block& block) {
  UNROLL for (int i = 0; i < 16; i++) words[i] = pack(block[2 * i], block[2 * i + 1]);
}

// The two matmuls, which must be enclosed by `mma_begin` and `mma_end`. `mma_scores` computes
// block = own @ tile^T, and `mma_weighted` computes sums += weights @ tile.
#if WGMMA
#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

template <int transposed> FUNCTION void multiply(Block& d, const Word* a, Word address, bool add) {
  // The matrix descriptor: groups of eight rows are 1024 bytes apart, with the 128-byte swizzle.
  const unsigned long long matrix = 0x4000004000400000ull | (address >> 4 & 0x3fff);
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
               "%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, add, 1, 1, %38; }"
               : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(matrix), "r"((int)add), "n"(transposed));
}

// wgmma is asynchronous, and the compiler does not know that it uses these registers until the wait.
template <int n> FUNCTION void pin(float (&x)[n]) { UNROLL for (int i = 0; i < n; i++) asm volatile("" : "+f"(x[i]) :: "memory"); }
template <int n> FUNCTION void pin(Word (&x)[n]) { UNROLL for (int i = 0; i < n; i++) asm volatile("" : "+r"(x[i]) :: "memory"); }
FUNCTION void pin(Block (&x)[PANELS]) { UNROLL for (int p = 0; p < PANELS; p++) pin(x[p]); }

template <class... T> FUNCTION void mma_begin(T&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <class... T> FUNCTION void mma_end(T&... registers) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (pin(registers), ...);
}

FUNCTION void mma_scores(Block& block, const Word (&own)[SLICES * 4], Word tile) {
  UNROLL for (int s = 0; s < SLICES; s++) multiply<0>(block, own + 4 * s, tile + s / 4 * PANEL_BYTES + s % 4 * 32, s > 0);
}

FUNCTION void mma_weighted(Block (&sums)[PANELS], const Word (&weights)[16], Word tile) {
  UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int s = 0; s < 4; s++)
    multiply<1>(sums[p], weights + 4 * s, tile + p * PANEL_BYTES + s * 2048, true);
}
#else
template <class... T> FUNCTION void mma_begin(T&...) {}
template <class... T> FUNCTION void mma_end(T&...) {}

// Accumulates 16 columns of a block, from the four 8 by 8 matrices whose rows the lanes point to.
template <bool transposed> FUNCTION void multiply(float* d, const Word* a, Word panel, int row, int chunk) {
  const Word address = panel + row * 128 + (chunk ^ row % 8) * 16;
  Word b[4];
  if (transposed) asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address) : "memory");
  else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address) : "memory");
  UNROLL for (int i = 0; i < 2; i++)
    asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[4 * i]), "+f"(d[4 * i + 1]), "+f"(d[4 * i + 2]), "+f"(d[4 * i + 3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
}

FUNCTION void mma_scores(Block& block, const Word (&own)[SLICES * 4], Word tile) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < 32; i++) block[i] = 0;
  UNROLL for (int s = 0; s < SLICES; s++) UNROLL for (int j = 0; j < 4; j++)
    multiply<false>(block + 8 * j, own + 4 * s, tile + s / 4 * PANEL_BYTES, j * 16 + lane / 16 * 8 + lane % 8, s % 4 * 2 + lane / 8 % 2);
}

FUNCTION void mma_weighted(Block (&sums)[PANELS], const Word (&weights)[16], Word tile) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int s = 0; s < 4; s++) UNROLL for (int j = 0; j < SLICES; j++)
    multiply<true>(sums[j / 4] + j % 4 * 8, weights + 4 * s, tile + j / 4 * PANEL_BYTES, s * 16 + lane % 16, j % 4 * 2 + lane / 16);
}
#endif

extern __shared__ __align__(16) char memory[];
FUNCTION Word tiles() { return ((Word)__cvta_generic_to_shared(memory) + 1023) & ~1023u; }

// A software pipeline over the rows from `first` to `end`, 64 at a time. `fetch(stage, row)` starts
// the copies STAGES - 1 tiles ahead, and `visit(stage, row)` runs once they have arrived.
template <class Fetch, class Visit> FUNCTION void pipeline(int first, int end, Fetch fetch, Visit visit) {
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

FUNCTION bool attends(int query, int key) { return key < VISIBLE_KEYS && (!CAUSAL || key <= query); }

// The first of this warpgroup's 64 rows. The shuffle tells the compiler that the value is uniform.
FUNCTION int warpgroup_row(int first) { return first + __shfl_sync(~0u, threadIdx.x / 128 * 64, 0); }

// The online softmax of a thread's two rows, in base 2.
struct OnlineSoftmax {
  float maximum[2] = {NEG_INF, NEG_INF}, total[2] = {0, 0};

  // Turns dot products into weights, and rescales the sums so far to the new maximum.
  FUNCTION void update(Block& block, Block (&sums)[PANELS]) {
    float new_max[2] = {maximum[0], maximum[1]}, shift[2], rescale[2];
    UNROLL for (int i = 0; i < 32; i++) new_max[row_of(i)] = fmaxf(new_max[row_of(i)], block[i]);
    UNROLL for (int r = 0; r < 2; r++) {
      new_max[r] = row_max(new_max[r]);
      shift[r] = new_max[r] == NEG_INF ? 0 : new_max[r] * SCALE_LOG2;
      rescale[r] = new_max[r] == NEG_INF ? 1 : fast_exp2((maximum[r] - new_max[r]) * SCALE_LOG2);
      maximum[r] = new_max[r];
      total[r] *= rescale[r];
    }
    UNROLL for (int i = 0; i < 32; i++) total[row_of(i)] += block[i] = fast_exp2(fmaf(block[i], SCALE_LOG2, -shift[row_of(i)]));
    UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int i = 0; i < 32; i++) sums[p][i] *= rescale[row_of(i)];
  }

  FUNCTION void normalizers(float (&factor)[2], float scale) {
    UNROLL for (int r = 0; r < 2; r++) total[r] = row_sum(total[r]), factor[r] = total[r] == 0 ? 0 : scale / total[r];
  }
};

// Under a causal mask the last queries have the most work, so they are scheduled first.
FUNCTION int first_query() { return ((QUERIES + ROWS - 1) / ROWS - 1 - blockIdx.x / HEADS) * ROWS; }
FUNCTION int keys_end(int rows_end) { return CAUSAL ? min(rows_end, VISIBLE_KEYS) : VISIBLE_KEYS; }
FUNCTION bool needs_mask(int group_row, int key) { return (CAUSAL && key >= group_row) || (VISIBLE_KEYS % 64 && key + 64 > VISIBLE_KEYS); }

#define OPERANDS \
  const int head = blockIdx.x % HEADS; \
  const Rows<QUERY_STRIDE, QUERIES> queries{query + QUERY_START}; \
  const Rows<KEY_STRIDE, VISIBLE_KEYS> keys{key + KEY_START}; \
  const Rows<VALUE_STRIDE, VISIBLE_KEYS> values{value + VALUE_START};

#if defined(FORWARD)
// The slow path. A weight of 0 times a masked value that is not finite gives NaN, and so does a huge
// score once it is rounded. The four threads of a row that is not finite therefore compute it again.
template <class Q, class K, class V> __device__ __noinline__ void recompute_row(Q queries, K keys, V values, int row, Half* target) {
  float sums[DEPTH / 4] = {}, maximum = NEG_INF, total = 0;
  const int first = threadIdx.x % 4 * (DEPTH / 4);
  _Pragma("unroll 1") for (int j = 0; j < keys_end(row + 1); j++) {
    float score = 0;
    _Pragma("unroll 1") for (int d = 0; d < DEPTH; d++) score = fmaf(queries.at(row, d), keys.at(j, d), score);
    if (score == NEG_INF) continue;
    const float new_max = fmaxf(maximum, score), rescale = expf((maximum - new_max) * SCALE), weight = expf((score - new_max) * SCALE);
    _Pragma("unroll 1") for (int d = 0; d < DEPTH / 4; d++) sums[d] = fmaf(weight, values.at(j, first + d), sums[d] * rescale);
    maximum = new_max, total = total * rescale + weight;
    if (total != total) break;
  }
  _Pragma("unroll 1") for (int d = 0; d < DEPTH / 4; d++) target[first + d] = pack(total == 0 ? 0 : sums[d] / total, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
NAME(const Half* query, const Half* key, const Half* value, Half* result) {
  PROLOGUE
  OPERANDS
  const int first = first_query(), group_row = warpgroup_row(first);
  Word own[SLICES * 4], weights[16];
  Block sums[PANELS] = {}, block = {};
  OnlineSoftmax softmax;
  queries.to_registers(own, first);
  pipeline(0, keys_end(first + ROWS), [&](int stage, int row) {
    keys.to_shared(tiles() + stage * STAGE_BYTES, row);
    values.to_shared(tiles() + stage * STAGE_BYTES + TILE_BYTES, row);
  }, [&](int stage, int row) {
    if (CAUSAL && row > group_row) return;
    mma_begin(block, own);
    mma_scores(block, own, tiles() + stage * STAGE_BYTES);
    mma_end(block);
    if (needs_mask(group_row, row)) {
      UNROLL for (int i = 0; i < 32; i++) if (!attends(own_row(first, row_of(i)), row + column_of(i))) block[i] = NEG_INF;
    }
    softmax.update(block, sums);
    pack_block(weights, block);
    mma_begin(sums, weights);
    mma_weighted(sums, weights, tiles() + stage * STAGE_BYTES + TILE_BYTES);
    mma_end(sums, weights);
  });
  float factor[2], check[2];
  softmax.normalizers(factor, 1);
  result += head * QUERIES * DEPTH;
  store(result, QUERIES, first, sums, factor);
  // From 2^24 on, the rounding error of score * SCALE_LOG2 would be visible in the weights.
  UNROLL for (int r = 0; r < 2; r++) check[r] = fabsf(softmax.maximum[r]) * SCALE_LOG2 < 0x1p24f ? 0 : NEG_INF;
  UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int i = 0; i < 32; i++) check[row_of(i)] = fmaf(sums[p][i], 0, check[row_of(i)]);
  UNROLL for (int r = 0; r < 2; r++) {
    const int row = own_row(first, r);
    const bool wrong = row_sum(check[r]) != 0;
    __syncwarp();
    if (wrong && row < QUERIES) recompute_row(queries, keys, values, row, result + row * DEPTH);
  }
}

#elif defined(GRAD_QUERIES)
// Computes dQ. It recomputes the softmax, and saves two statistics of each query for GRAD_KEYS:
// the log-sum-exp in base 2, and delta, the dot product of the result with its gradient.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
NAME(const Half* grad, const Half* query, const Half* key, const Half* value, const Half* result, Half* grad_query, float2* stats) {
  PROLOGUE
  OPERANDS
  const int first = first_query(), group_row = warpgroup_row(first);
  Word own[SLICES * 4], own_grad[SLICES * 4], weights[16];
  Block sums[PANELS] = {}, block = {}, grad_weights = {};
  OnlineSoftmax softmax;
  float delta[2] = {0, 0};
  Rows<RESULT_STRIDE, QUERIES>{result + RESULT_START}.to_registers(own, first);
  Rows<GRAD_STRIDE, QUERIES>{grad + GRAD_START}.to_registers(own_grad, first);
  UNROLL for (int i = 0; i < SLICES * 4; i++) delta[i % 2] += widen(own[i]) * widen(own_grad[i]) + widen(own[i] >> 16) * widen(own_grad[i] >> 16);
  UNROLL for (int r = 0; r < 2; r++) delta[r] = row_sum(delta[r]);
  queries.to_registers(own, first);
  pipeline(0, keys_end(first + ROWS), [&](int stage, int row) {
    keys.to_shared(tiles() + stage * STAGE_BYTES, row);
    values.to_shared(tiles() + stage * STAGE_BYTES + TILE_BYTES, row);
  }, [&](int stage, int row) {
    if (CAUSAL && row > group_row) return;
    mma_begin(block, grad_weights, own, own_grad);
    mma_scores(block, own, tiles() + stage * STAGE_BYTES);
    mma_scores(grad_weights, own_grad, tiles() + stage * STAGE_BYTES + TILE_BYTES);
    mma_end(block, grad_weights);
    if (needs_mask(group_row, row)) {
      UNROLL for (int i = 0; i < 32; i++) if (!attends(own_row(first, row_of(i)), row + column_of(i))) block[i] = NEG_INF, grad_weights[i] = delta[row_of(i)];
    }
    softmax.update(block, sums);
    UNROLL for (int i = 0; i < 32; i++) block[i] *= grad_weights[i] - delta[row_of(i)];
    pack_block(weights, block);
    mma_begin(sums, weights);
    mma_weighted(sums, weights, tiles() + stage * STAGE_BYTES);
    mma_end(sums, weights);
  });
  float factor[2];
  softmax.normalizers(factor, SCALE);
  store(grad_query + head * QUERIES * DEPTH, QUERIES, first, sums, factor);
  UNROLL for (int r = 0; r < 2; r++) {
    const int row = own_row(first, r);
    const float lse = row >= QUERIES || softmax.total[r] == 0 ? -NEG_INF : fmaf(softmax.maximum[r], SCALE_LOG2, log2f(softmax.total[r]));
    if (threadIdx.x % 4 == 0 && row < PADDED) stats[head * PADDED + row] = make_float2(lse, delta[r]);
  }
}

#elif defined(GRAD_KEYS)
// Computes dK and dV. A warp owns keys here, so each block is the transpose of the other kernels'.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
NAME(const Half* grad, const Half* query, const Half* key, const Half* value, const float2* stats, Half* grad_key, Half* grad_value) {
  PROLOGUE
  OPERANDS
  const Rows<GRAD_STRIDE, QUERIES> grads{grad + GRAD_START};
  const int first = blockIdx.x / HEADS * ROWS, group_row = warpgroup_row(first);
  const Word stats_tiles = tiles() + STAGES * STAGE_BYTES;  // For each stage, the statistics of 64 queries.
  Word own_keys[SLICES * 4], own_values[SLICES * 4], weights[16], grad_scores[16];
  Block key_sums[PANELS] = {}, value_sums[PANELS] = {}, block = {}, grad_weights = {};
  keys.to_registers(own_keys, first);
  values.to_registers(own_values, first);
  pipeline(CAUSAL ? first : 0, QUERIES, [&](int stage, int row) {
    queries.to_shared(tiles() + stage * STAGE_BYTES, row);
    grads.to_shared(tiles() + stage * STAGE_BYTES + TILE_BYTES, row);
    if (threadIdx.x < 32)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   :: "r"(stats_tiles + stage * 512 + threadIdx.x * 16), "l"(stats + head * PADDED + row + threadIdx.x * 2) : "memory");
  }, [&](int stage, int row) {
    if (CAUSAL && row < group_row) return;
    mma_begin(block, grad_weights, own_keys, own_values);
    mma_scores(block, own_keys, tiles() + stage * STAGE_BYTES);
    mma_scores(grad_weights, own_values, tiles() + stage * STAGE_BYTES + TILE_BYTES);
    mma_end(block, grad_weights);
    const float4* stats_tile = (const float4*)__cvta_shared_to_generic(stats_tiles + stage * 512);
    UNROLL for (int i = 0; i < 32; i++) {
      const float4 two = stats_tile[column_of(i) / 2];
      block[i] = fast_exp2(fmaf(block[i], SCALE_LOG2, -(i % 2 ? two.z : two.x)));
      grad_weights[i] = block[i] * (grad_weights[i] - (i % 2 ? two.w : two.y));
    }
    if ((CAUSAL && row == group_row) || (QUERIES % 64 && row + 64 > QUERIES)) {
      UNROLL for (int i = 0; i < 32; i++)
        if (row + column_of(i) >= QUERIES || !attends(row + column_of(i), own_row(first, row_of(i)))) block[i] = grad_weights[i] = 0;
    }
    pack_block(weights, block);
    pack_block(grad_scores, grad_weights);
    mma_begin(key_sums, value_sums, weights, grad_scores);
    mma_weighted(value_sums, weights, tiles() + stage * STAGE_BYTES + TILE_BYTES);
    mma_weighted(key_sums, grad_scores, tiles() + stage * STAGE_BYTES);
    mma_end(key_sums, value_sums, weights, grad_scores);
  });
  store(grad_key + head * KEYS * DEPTH, KEYS, first, key_sums, {SCALE, SCALE});
  store(grad_value + head * KEYS * DEPTH, KEYS, first, value_sums, {1, 1});
}
#endif
