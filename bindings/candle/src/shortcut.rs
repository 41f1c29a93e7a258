//! Inference on dense rows on the CPU. On a single row, finding the prepared operation would cost more than the work.

use std::sync::{Arc, OnceLock};

use bytemuck::zeroed_vec;
use candle_core::{DType, Error, Storage, Tensor, WithDType};
use mvn_runtime::cpu::Prepared;
use mvn_runtime::half::{bf16, f16};
use mvn_runtime::{ANY, Args, Cpu, Element, Layout, Norm};

use crate::cache::Cache;
use crate::dtype::from_candle;
use crate::form::MAX_RANK;
use crate::graph::constant;
use crate::locks::Locks;
use crate::options::Options;

/// Up to these bytes, a copy is the quickest new vector: glibc's cache for each thread does not serve zeroed memory.
const SMALL: usize = 1024;

/// A layer's own hold on the one operation that serves every such call. A change of the layer's options resets it.
#[derive(Clone, Default)]
pub(crate) struct Shortcut(OnceLock<Option<Arc<Prepared>>>);

impl std::fmt::Debug for Shortcut {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Shortcut").finish_non_exhaustive()
    }
}

impl Shortcut {
    /// y, unless the call is of another kind or has a mistake, which the usual way then names.
    pub fn forward(
        &self,
        options: Options,
        epsilon: f64,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Option<Tensor> {
        let (&len, leading) = x.dims().split_last()?;
        let is_dense = x.is_contiguous() && x.dtype() == weight.dtype() && weight.dims().last() == Some(&len);
        let ranks = weight.rank().max(bias.map_or(0, Tensor::rank))..=MAX_RANK;
        if !is_dense || x.track_op() || !x.device().is_cpu() || !ranks.contains(&x.rank()) {
            return None;
        }
        let prepared = self.0.get_or_init(|| prepare(options, len, weight, bias)).as_deref()?;
        let rows = leading.iter().product();
        let run = match x.dtype() {
            DType::F16 => run::<f16>,
            DType::BF16 => run::<bf16>,
            _ => run::<f32>,
        };
        run(prepared, epsilon, rows, x, weight, bias)
    }
}

/// `None` if the layer itself is of another kind.
fn prepare(options: Options, len: usize, weight: &Tensor, bias: Option<&Tensor>) -> Option<Arc<Prepared>> {
    // adaLN makes a layer for each call.
    static PREPARED: Cache<(Options, mvn_runtime::DType, usize, bool), Prepared> = Cache::new();

    let is_row = |row: &Tensor| row.is_contiguous() && row.dims().last() == Some(&len) && row.elem_count() == len;
    let is_fixed_row = |row: &Tensor| is_row(row) && row.dtype() == weight.dtype() && !row.track_op();
    let dtype = from_candle(weight.dtype()).filter(|_| is_fixed_row(weight) && bias.is_none_or(is_fixed_row))?;
    let prepare = || {
        let layout = Layout::new(dtype, &[ANY, len]).scale(dtype, &[len]);
        let norm = Norm::layer().mean(options.mean).scale_offset(f32::from_bits(options.scale_offset));
        let norm = norm.round_before_scale(options.round_before_scale).activation(options.activation);
        norm.prepare(&Cpu, &if bias.is_some() { layout.bias(dtype, &[len]) } else { layout }).map_err(Error::wrap)
    };
    PREPARED.get(&(options, dtype, len, bias.is_some()), prepare).ok()
}

fn run<T: Element + WithDType>(
    prepared: &Prepared,
    epsilon: f64,
    rows: usize,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Option<Tensor> {
    let locks = Locks::<3>::of([x, weight].into_iter().chain(bias));
    let mut storages = locks.storages();
    let mut elements_of = |tensor| elements::<T>(tensor, storages.next()?);
    let (values, scale) = (elements_of(x)?, elements_of(weight)?);
    let mut y = if size_of_val(values) <= SMALL { values.to_vec() } else { zeroed_vec(values.len()) };
    // `Args` is large, and is built in place only if no branch comes between its setters.
    let args = || Args::new().batch(rows).epsilon(epsilon as f32).x(values).scale(scale);
    let outcome = match bias {
        Some(bias) => elements_of(bias).map(|bias| prepared.run(args().bias(bias).y(&mut y)))?,
        None => prepared.run(args().y(&mut y)),
    };
    outcome.ok()?;
    Some(constant((Storage::Cpu(T::to_cpu_storage_owned(y)), x.shape().clone())))
}

/// Those of a dense tensor on the CPU.
fn elements<'a, T: WithDType>(tensor: &Tensor, storage: &'a Storage) -> Option<&'a [T]> {
    let Storage::Cpu(storage) = storage else { return None };
    storage.as_slice().ok()?.get(tensor.layout().start_offset()..)?.get(..tensor.elem_count())
}
