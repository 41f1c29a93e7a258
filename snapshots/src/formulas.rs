//! Formulas of real models, at real sizes.

use mvn_runtime::DType::{BF16, F32, U8};
use mvn_runtime::Norm;

use crate::Case;

pub(crate) const DIT: &str = "sum = h + gate * x; y = norm(sum) * (1 + scale) + shift";
pub(crate) const SANDWICH: &str = "sum = h + (rms(x) * (1 + a)) as bf16; y = rms(sum) * (1 + b)";
pub(crate) const ROPE: &str = "let n = (rms(q) * w) as bf16; y = n * cos + rotate(n, 64) * sin";
pub(crate) const BLOCK_FP8: &str =
    "let n = (rms(x) * w) as bf16; scales = max(amax(n, 128), 1e-4) / 448; q = (n / scales) as f8e4m3";
pub(crate) const UNET: &str = "y = silu(norm(x + conv_bias + time) * scale + bias)";

/// Each has its streams in bf16.
pub fn formulas() -> Vec<Case> {
    let rows = |name, text| Case::formula(name, Norm::layer(), text);
    let nhwc = |name, text| Case::formula(name, Norm::group(32).channel_axis(-1), text);
    let row_fp8 =
        "let y = norm(x) * (1 + scale) + shift; scales = max(amax(y), 1e-4) / 448; q = (y / scales) as f8e4m3";
    let bert = "y = norm((x + bias) * keep / 0.9 + h) * w + b";
    vec![
        rows("DiT block", DIT).inputs("h x", BF16, &[2, 4096, 3072]).inputs("gate scale shift", BF16, &[2, 1, 3072]),
        rows("Gemma sandwich", SANDWICH).inputs("h x", BF16, &[8192, 3584]).inputs("a b", BF16, &[3584]),
        rows("Qwen RoPE", ROPE).inputs("q", BF16, &[8192, 32, 128]).inputs("w", BF16, &[128]).inputs(
            "cos sin",
            BF16,
            &[8192, 1, 128],
        ),
        rows("gated RMSNorm", "y = rms(x) as bf16 * w * silu(gate)").inputs("x gate", BF16, &[8192, 32, 128]).inputs(
            "w",
            BF16,
            &[128],
        ),
        rows("DeepSeek fp8", BLOCK_FP8).inputs("x", BF16, &[4096, 7168]).inputs("w", BF16, &[7168]),
        rows("fp8 rows", row_fp8).inputs("x", BF16, &[2, 4096, 3072]).inputs("scale shift", BF16, &[2, 1, 3072]),
        rows("BERT dropout", bert).inputs("x h", BF16, &[16384, 1024]).inputs("keep", U8, &[16384, 1024]).inputs(
            "bias w b",
            F32,
            &[1024],
        ),
        nhwc("UNet block", UNET).inputs("x", BF16, &[8, 128, 128, 320]).inputs("time", BF16, &[8, 1, 1, 320]).inputs(
            "conv_bias scale bias",
            BF16,
            &[320],
        ),
        nhwc("VAE block", "sum = skip + x + conv_bias; y = silu(norm(sum) * scale + bias)")
            .inputs("skip x", BF16, &[1, 256, 256, 256])
            .inputs("conv_bias scale bias", BF16, &[256]),
    ]
}
