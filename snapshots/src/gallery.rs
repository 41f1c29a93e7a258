//! Small kernels with schedules of their own, which stay still when the planner is retuned.

use mvn_codegen::ptx::Verified;
use mvn_codegen::{Hints, LenRange, Path, Plan, Schedule, Sharing, Strategy, Tiling, Totals};
use mvn_runtime::DType::{BF16, F8E4M3, F8E5M2, F16, F32, I8, U8};
use mvn_runtime::{ANY, Activation, Norm, Role, Step};

use crate::Case;
use crate::case::gpu;
use crate::formulas::{BLOCK_FP8, DIT, ROPE, SANDWICH, UNET};

/// A case, and how to carry it out.
#[derive(Clone)]
pub struct Sample {
    /// What is computed.
    pub case: Case,
    /// The target.
    pub sm: u32,
    strategy: Strategy,
}

impl Sample {
    /// One vector of `width` elements in each thread, on sm_90.
    fn new(case: Case, tiling: Tiling, width: u32) -> Self {
        let (len, hints) = (LenRange::ALL, Hints::default());
        let schedule = Schedule {
            tiling,
            width,
            vectors: 1,
            sharing: Sharing::Alone,
            laps: false,
            stash: 0,
            aligned: true,
            len,
            hints,
        };
        Self { case, sm: 90, strategy: schedule.into() }
    }

    fn on(self, sm: u32) -> Self {
        Self { sm, ..self }
    }

    fn with(mut self, change: impl FnOnce(&mut Schedule)) -> Self {
        change(&mut self.strategy.schedule);
        self
    }

    fn sharing(self, sharing: Sharing) -> Self {
        self.with(|schedule| schedule.sharing = sharing)
    }

    fn split(self) -> Self {
        self.sharing(Sharing::Split { measure_blocks: 8, apply_blocks: 8 })
    }

    /// Sums dscale and dbias along with dx, or else `apart` from it.
    fn summing(mut self, apart: bool) -> Self {
        let own = self.strategy.schedule;
        let schedule = Schedule { tiling: rows(8, 4), width: 1, vectors: 2, ..own };
        self.strategy.totals = Some(Totals { apart: vec![own; usize::from(apart)], blocks: 1, adding: vec![schedule] });
        self
    }

    /// The launches of that one strategy.
    pub fn plan(&self) -> Plan {
        Plan::with_strategy(&self.case.problem(), &gpu(self.sm), self.strategy.clone())
            .expect("the target is new enough")
    }

    /// The kernel of each launch.
    pub fn kernels(&self) -> Vec<Verified> {
        self.plan().variants().iter().map(|variant| variant.generate()).collect()
    }
}

fn rows(team: u32, teams: u32) -> Tiling {
    Tiling::Rows { team, teams, path: Path::Direct }
}

fn peeled(team: u32) -> Tiling {
    Tiling::Rows { team, teams: 1, path: Path::Peeled }
}

fn interleaved(columns: u32, rows: u32, fold: u32) -> Tiling {
    Tiling::Interleaved { columns, rows, fold }
}

/// A plain kernel of each kind, for features to be added to.
pub fn specimens() -> Vec<Sample> {
    vec![
        Sample::new(Case::rows("rows", F16, &[2, 512]), rows(64, 1), 8),
        Sample::new(Case::rows("peeled", F16, &[2, 251]), peeled(32), 8),
        Sample::new(Case::rows("cluster", BF16, &[2, 512]), rows(32, 1), 8).sharing(Sharing::Cluster(2)),
        Sample::new(Case::rows("split", BF16, &[1, 4096]), rows(32, 1), 8).split(),
        Sample::new(Case::nchw("planar", 2, BF16, &[2, 8, 64]), rows(32, 1), 8),
        Sample::new(Case::nhwc("interleaved", 4, F16, &[2, 16, 32]), interleaved(4, 16, 1), 8),
    ]
}

/// The kernels that are shown whole. Between them they have every part of the generator.
pub fn gallery() -> Vec<Sample> {
    [short_rows(), long_rows(), groups_and_axes(), fused(), formulas(), steps(), backward()].concat()
}

fn short_rows() -> Vec<Sample> {
    let statistics = Case::rows("rows_block", F32, &[2, 256]).affine().layout(|layout| layout.mean().rstd());
    let centred = Case::rows("rows_mean_only", F32, &[9, 14]).norm(|norm| norm.variance(false).nan_to_zero(true));
    let turing = Case::rows("rows_bf16_on_sm75", BF16, &[2, 64]).rms().norm(|norm| norm.epsilon_outside(true));
    let open = Case::rows("rows_open_len", F16, &[2, ANY]).rms();
    vec![
        Sample::new(Case::rows("rows_warp", BF16, &[2, 256]).rms().scale(), rows(32, 1), 8)
            .with(|schedule| schedule.hints.early_inputs = true),
        Sample::new(statistics, rows(64, 1), 4),
        Sample::new(centred, rows(4, 8), 2).with(|schedule| schedule.vectors = 2).on(80),
        Sample::new(turing, rows(32, 1), 2).on(75),
        Sample::new(Case::rows("rows_peeled", F16, &[3, 251]).rms().scale(), peeled(32), 8),
        Sample::new(Case::rows("rows_unaligned", F32, &[3, 101]).rms(), peeled(32), 4)
            .with(|schedule| schedule.aligned = false),
        Sample::new(
            Case::rows("rows_staged", F16, &[99, 3]).rms(),
            Tiling::Rows { team: 2, teams: 32, path: Path::Staged },
            1,
        )
        .with(|schedule| (schedule.vectors, schedule.hints.blocks_ahead) = (2, 100)),
        Sample::new(open, rows(32, 1), 2).with(|schedule| schedule.len.multiple = 2).on(75),
    ]
}

fn long_rows() -> Vec<Sample> {
    let hints = Hints { early_trigger: true, prefetch: true, ..Hints::default() };
    vec![
        Sample::new(Case::rows("long_stashed", F32, &[2, 256]), rows(32, 1), 2)
            .with(|schedule| (schedule.stash, schedule.hints) = (2, hints)),
        Sample::new(Case::rows("long_early_weights", F32, &[2, 180]).rms().scale(), rows(32, 1), 2)
            .with(|schedule| (schedule.stash, schedule.hints.early_inputs) = (2, true)),
        Sample::new(Case::rows("long_cluster", F32, &[2, 128]), rows(32, 1), 2).sharing(Sharing::Cluster(2)),
        Sample::new(Case::rows("long_split", F32, &[1, 1000]), rows(32, 1), 2).split(),
        Sample::new(Case::rows("long_cooperative", F32, &[1, 1000]).rms(), rows(32, 1), 2)
            .with(|schedule| (schedule.stash, schedule.hints.trips_ahead) = (1, 1))
            .sharing(Sharing::Cooperative { blocks: 8 }),
    ]
}

fn groups_and_axes() -> Vec<Sample> {
    let silu = |norm: Norm| norm.activation(Activation::Silu);
    let strided = Case::new("axes_strided", Norm::axes(&[0, 2]), F32, &[3, 5, 7], &[5, 1])
        .scale()
        .layout(|layout| layout.strides(Role::X, &[1 << 12, 20, 2]));
    vec![
        Sample::new(Case::nchw("planar_groups", 2, F16, &[2, 8, 32]).affine().norm(silu), rows(32, 1), 4),
        Sample::new(Case::nchw("planar_7x7", 2, F32, &[2, 4, 7, 7]).scale(), rows(64, 1), 2),
        Sample::new(Case::nhwc("interleaved_groups", 4, F16, &[2, 10, 12]).affine(), interleaved(3, 10, 1), 4),
        Sample::new(Case::nhwc("interleaved_folded", 3, F32, &[2, 20, 3]), interleaved(3, 10, 2), 2),
        Sample::new(Case::nhwc("interleaved_split", 4, F32, &[1, 300, 8]), interleaved(4, 8, 1), 2).split(),
        Sample::new(strided, rows(32, 1), 1),
    ]
}

fn fused() -> Vec<Sample> {
    let pair = |name, dtype| Case::rows(name, dtype, &[2, 64]).rms();
    let activated = |name, activation| pair(name, F32).norm(|norm| norm.activation(activation));
    let modulated = Case::new("fused_modulate", Norm::rms(), BF16, &[2, 3, 64], &[2, 1, 64]).affine();
    let cases = [
        pair("fused_residual", BF16).layout(|layout| layout.residual(F32, &[2, 64]).sum(F32)),
        modulated.norm(|norm| norm.scale_offset(1.0).round_before_scale(true)),
        activated("fused_elu", Activation::Elu),
        activated("fused_gelu", Activation::Gelu),
        activated("fused_tanh_to_i8", Activation::Tanh).layout(|layout| layout.y(I8).out_scale()),
        pair("fused_e4m3", F16).layout(|layout| layout.y(F8E4M3).out_scale()),
        pair("fused_e5m2_row_scale", F16).layout(|layout| layout.y(F8E5M2)),
    ];
    let turing =
        Sample::new(pair("fused_i8_row_scale_on_sm75", F32).layout(|layout| layout.y(I8)), rows(32, 1), 2).on(75);
    cases.into_iter().map(|case| Sample::new(case, rows(32, 1), 2)).chain([turing]).collect()
}

fn formulas() -> Vec<Sample> {
    let rows_of = |name, text| Case::formula(name, Norm::layer(), text);
    let dit =
        rows_of("formula_dit", DIT).inputs("h x", BF16, &[2, 3, 64]).inputs("gate scale shift", BF16, &[2, 1, 64]);
    let sandwich = rows_of("formula_sandwich", SANDWICH).inputs("h x", BF16, &[2, 128]).inputs("a b", BF16, &[128]);
    let rope = rows_of("formula_rope", ROPE).inputs("q", BF16, &[2, 3, 128]).inputs("w", BF16, &[128]);
    let blocks = rows_of("formula_block_fp8", BLOCK_FP8).inputs("x", BF16, &[2, 128]).inputs("w", BF16, &[128]);
    let unet = Case::formula("formula_unet", Norm::group(2).channel_axis(-1), UNET).inputs("x", F16, &[2, 8, 8]);
    let functions = "let v = if keep != 0 { erf(rms(x)) } else { min(softplus(x), ln(p)) };
        y = if v <= 1 { v as f8e4m3 } else { ceil_pow2(v) as f8e5m2 * v as i8 }";
    let functions = rows_of("formula_functions", functions).inputs("x", F32, &[2, 32]).inputs("keep", U8, &[2, 32]);
    vec![
        Sample::new(dit, rows(32, 1), 2),
        Sample::new(sandwich, rows(32, 1), 2).sharing(Sharing::Cluster(2)),
        Sample::new(rope.inputs("cos sin", BF16, &[2, 1, 128]), rows(32, 1), 2).with(|schedule| schedule.vectors = 2),
        Sample::new(blocks, rows(32, 1), 4),
        Sample::new(
            unet.inputs("time", F16, &[2, 1, 8]).inputs("conv_bias scale bias", F16, &[8]),
            interleaved(4, 8, 1),
            2,
        ),
        Sample::new(functions.layout(|layout| layout.scalar("p")), rows(32, 1), 1),
    ]
}

fn steps() -> Vec<Sample> {
    let step = |name, step| Case::rows(name, F32, &[2, 64]).norm(|norm| norm.step(step));
    vec![
        Sample::new(step("step_moments", Step::Moments), rows(32, 1), 2),
        Sample::new(step("step_merge", Step::Merge(3)), rows(1, 32), 1),
        Sample::new(step("step_apply", Step::Apply), rows(32, 1), 2),
        Sample::new(step("step_stored", Step::ApplyStored), rows(32, 1), 2),
    ]
}

fn backward() -> Vec<Sample> {
    let silu = |norm: Norm| norm.activation(Activation::Silu);
    let modulated = Case::new("backward_apart", Norm::rms().scale_offset(1.0), F32, &[2, 5, 64], &[2, 1, 64]);
    let outside = Case::rows("backward_dx", F32, &[2, 60]).norm(|norm| norm.epsilon_outside(true)).residual();
    let groups = Case::nhwc("backward_interleaved", 4, F16, &[2, 8, 8]).training().norm(silu);
    vec![
        Sample::new(outside.backward().layout(|layout| layout.dsum(F32, &[2, 60])), rows(32, 1), 2),
        Sample::new(Case::rows("backward_rows", BF16, &[5, 128]).training(), rows(64, 2), 2).summing(false),
        Sample::new(groups, interleaved(4, 8, 1), 2).summing(false),
        Sample::new(modulated.backward().dscale(), rows(32, 1), 2).summing(true),
    ]
}
