// The forward pass of `compute_default_block` in reference.py, for a few tokens. It reads the stored parameters.

#include <algorithm>
#include <cmath>
#include <vector>

namespace {

float compute_inner_product(const float* a, const float* b, int size) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int index = 0; index < size; index++) total += a[index] * b[index];
  return total;
}

// Writes the inner products of `shared` with four vectors that are `stride` apart.
inline void compute_four_inner_products(
    const float* shared, const float* vectors, long stride, int size, float* totals) {
  float a = 0, b = 0, c = 0, d = 0;
#pragma omp simd reduction(+ : a, b, c, d)
  for (int index = 0; index < size; index++) {
    a += shared[index] * vectors[index];
    b += shared[index] * vectors[stride + index];
    c += shared[index] * vectors[2 * stride + index];
    d += shared[index] * vectors[3 * stride + index];
  }
  totals[0] = a, totals[1] = b, totals[2] = c, totals[3] = d;
}

// y = x @ weight.T + bias. The weight is not in the cache during generation, and four distant rows load in parallel.
void apply_linear(
    const float* x, const float* weight, const float* bias, float* y, int tokens, int inputs, int outputs) {
  const long quarter = outputs / 4;
  float totals[4];
  for (long row = 0; row < quarter; row++) {
    for (int token = 0; token < tokens; token++) {
      compute_four_inner_products(x + token * inputs, weight + row * inputs, quarter * inputs, inputs, totals);
      for (int part = 0; part < 4; part++) {
        y[token * outputs + row + part * quarter] = totals[part] + bias[row + part * quarter];
      }
    }
  }
  for (long row = 4 * quarter; row < outputs; row++) {
    for (int token = 0; token < tokens; token++) {
      y[token * outputs + row] = compute_inner_product(x + token * inputs, weight + row * inputs, inputs) + bias[row];
    }
  }
}

void normalize_oscillators(const float* z, float* x, int H) {
  for (int i = 0; i < 4 * H; i += 4) {
    float square = z[i] * z[i] + z[i + 1] * z[i + 1] + z[i + 2] * z[i + 2] + z[i + 3] * z[i + 3];
    float inverse_norm = 1 / std::sqrt(std::max(square, float(SQUARED_NORM_EPS)));
    for (int n = 0; n < 4; n++) x[i + n] = z[i + n] * inverse_norm;
  }
}

// mixed = Σ_j row_j x_j
void mix_oscillators(const float* row, const float* x, float* __restrict mixed, int H) {
  std::fill(mixed, mixed + 4, 0.0f);
  for (int j = 0; j < H; j++) {
#pragma omp simd
    for (int n = 0; n < 4; n++) mixed[n] += row[j] * x[4 * j + n];
  }
}

}  // namespace

extern "C" void compute_output(
    const float* hidden, float* output, const float* input_weight, const float* input_bias, const float* J,
    const float* Om, const float* M, const float* output_weight, const float* output_bias,
    int tokens, int width, int H, int groups, int steps,
    float drive_gain, float coupling_gain, float amplitude_gain, float update_gain) {
  const int size = 4 * H, feature_count = size + groups;
  std::vector<float> scales(tokens), drives(tokens * size), features(tokens * feature_count), x(size);

  // `output` holds the normalized input until the readout overwrites it.
  for (int token = 0; token < tokens; token++) {
    const float* h = hidden + token * width;
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int index = 0; index < width; index++) total += std::abs(h[index]);
    const float scale = scales[token] = std::max(total / width, float(MIN_INPUT_SCALE)), limit = INPUT_LIMIT;
    float* u = output + token * width;
    for (int index = 0; index < width; index++) u[index] = std::min(std::max(h[index] / scale, -limit), limit);
  }
  apply_linear(output, input_weight, input_bias, drives.data(), tokens, width, size);

  for (int token = 0; token < tokens; token++) {
    const float* c = &drives[token * size];
    float *z = &features[token * feature_count], mixed[4];
    normalize_oscillators(c, x.data(), H);
    for (int step = 0; step < steps; step++) {
      for (int i = 0; i < H; i++) {
        mix_oscillators(J + i * H, x.data(), mixed, H);
        for (int n = 0; n < 4; n++) {
          for (int m = 0; m < 4; m++) mixed[n] += (Om[16 * i + 4 * n + m] - Om[16 * i + 4 * m + n]) * x[4 * i + m];
          z[4 * i + n] = x[4 * i + n] + drive_gain * c[4 * i + n] + coupling_gain * mixed[n];
        }
      }
      normalize_oscillators(z, x.data(), H);
    }
    for (int index = 0; index < size; index++) z[index] *= amplitude_gain;
    for (int group = 0; group < groups; group++) {
      mix_oscillators(M + group * H, x.data(), mixed, H);
      z[size + group] = std::sqrt(compute_inner_product(mixed, mixed, 4) + float(SQUARED_ORDER_EPS));
    }
  }

  apply_linear(features.data(), output_weight, output_bias, output, tokens, feature_count, width);
  for (int token = 0; token < tokens; token++) {
    const float gain = scales[token] * update_gain;
    for (int index = token * width; index < (token + 1) * width; index++) {
      output[index] = hidden[index] + gain * output[index];
    }
  }
}
