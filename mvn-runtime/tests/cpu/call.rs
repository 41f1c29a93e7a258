//! Calls on made-up data, whatever tensors the layout has.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use mvn_codegen::PerOperand;
use mvn_runtime::float8::{F8E4M3, F8E5M2};
use mvn_runtime::half::{bf16, f16};
use mvn_runtime::{Args, Cpu, DType, HostBuffer, Layout, Norm, Role, Simulator};

/// What outputs hold before a call.
const UNWRITTEN: u8 = 0x5a;

#[derive(Clone, PartialEq)]
pub struct Tensor {
    pub dtype: DType,
    /// Words, for their alignment.
    words: Vec<u64>,
    len: usize,
}

impl Tensor {
    fn of<T: Pod>(dtype: DType, elements: impl Iterator<Item = T>) -> Self {
        let elements: Vec<T> = elements.collect();
        let len = size_of_val(&elements[..]);
        let mut tensor = Self { dtype, words: vec![0; len.div_ceil(8)], len };
        tensor.bytes_mut().copy_from_slice(cast_slice(&elements));
        tensor
    }

    fn made_up(role: Role, dtype: DType, len: usize) -> Self {
        let values = noise(role as u64, len).into_iter().map(|value| match role {
            Role::X => 3.0 + 2.0 * value,
            Role::OutScale => 0.05,
            Role::GivenRstd => 1.0 + value / 2.0,
            Role::GivenMoments | Role::GivenVariance | Role::Shards => 2.0 + value,
            _ => value,
        });
        match dtype {
            _ if role.is_output() => Self::of(dtype, std::iter::repeat_n(UNWRITTEN, len * dtype.bytes())),
            DType::F16 => Self::of(dtype, values.map(f16::from_f32)),
            DType::BF16 => Self::of(dtype, values.map(bf16::from_f32)),
            DType::F32 => Self::of(dtype, values),
            _ => Self::of(dtype, values.map(f64::from)),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &cast_slice(&self.words)[..self.len]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[..self.len]
    }

    /// Each element, or `None` where it was left unwritten.
    pub fn values(&self) -> impl Iterator<Item = Option<f64>> {
        self.bytes().chunks(self.dtype.bytes()).map(|bytes| {
            let value = match self.dtype {
                DType::F8E4M3 => F8E4M3::from_bits(bytes[0]).to_f64(),
                DType::F8E5M2 => F8E5M2::from_bits(bytes[0]).to_f64(),
                DType::I8 => f64::from(bytes[0] as i8),
                _ if bytes.iter().all(|&byte| byte == UNWRITTEN) => return None,
                DType::F16 => cast_slice::<_, f16>(bytes)[0].to_f64(),
                DType::BF16 => cast_slice::<_, bf16>(bytes)[0].to_f64(),
                DType::F32 => cast_slice::<_, f32>(bytes)[0].into(),
                _ => cast_slice::<_, f64>(bytes)[0],
            };
            Some(value)
        })
    }
}

/// Numbers in [-1, 1).
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed;
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    std::iter::repeat_with(next).take(len).collect()
}

#[derive(Clone)]
pub struct Call {
    pub norm: Norm,
    pub layout: Layout,
    pub tensors: PerOperand<Option<Tensor>>,
}

impl Call {
    pub fn new(norm: &Norm, layout: &Layout) -> Self {
        let problem = norm.problem(layout).unwrap();
        let spans = problem.spans(problem.sizes(problem.batch.unwrap_or(1), 1)).unwrap();
        let tensor = |(role, dtype)| (role, Some(Tensor::made_up(role, dtype, spans[role] as usize)));
        Self { norm: norm.clone(), layout: layout.clone(), tensors: problem.spec.roles().map(tensor).collect() }
    }

    pub fn on_cpu(mut self) -> Self {
        self.norm.prepare(&Cpu, &self.layout).unwrap().run(self.args()).unwrap();
        self
    }

    pub fn on_simulator(mut self) -> Self {
        self.norm.prepare(&Simulator::default(), &self.layout).unwrap().run(self.args()).unwrap();
        self
    }

    /// Runs on the CPU with y on x and the sum on the residual.
    pub fn in_place(mut self) -> Self {
        let [mut x, mut residual] = [Role::X, Role::Residual].map(|role| self.tensors[role].take().unwrap());
        let prepared = self.norm.prepare(&Cpu, &self.layout).unwrap();
        let args = self.args().output_bytes(Role::X, x.dtype, x.bytes_mut());
        prepared.run(args.output_bytes(Role::Residual, residual.dtype, residual.bytes_mut())).unwrap();
        (self.tensors[Role::Y], self.tensors[Role::Sum]) = (Some(x), Some(residual));
        self
    }

    pub fn outputs(&self) -> impl Iterator<Item = (Role, &Tensor)> {
        Role::ALL.iter().filter(|role| role.is_output()).filter_map(|&role| Some((role, self.tensors[role].as_ref()?)))
    }

    fn args(&mut self) -> Args<HostBuffer<'_>> {
        let tensors = self.tensors.iter_mut().filter_map(|(role, tensor)| Some((role.role()?, tensor.as_mut()?)));
        tensors.fold(Args::new(), |args, (role, tensor)| match role.is_output() {
            true => args.output_bytes(role, tensor.dtype, tensor.bytes_mut()),
            false => args.input_bytes(role, tensor.dtype, tensor.bytes()),
        })
    }
}

/// Each way in which the device cuts the work of one thread, at sizes that make it cut.
pub fn geometries() -> Vec<(Norm, Vec<usize>)> {
    vec![
        (Norm::layer(), vec![300, 257]),
        (Norm::layer(), vec![9001, 3]),
        (Norm::layer(), vec![1, 70001]),
        (Norm::group(2), vec![2, 6, 71, 71]),
        (Norm::group(4), vec![5, 160, 7, 7]),
        (Norm::group(32).channel_axis(-1), vec![1, 21, 21, 320]),
        (Norm::group(2).channel_axis(-1), vec![2, 9, 21, 160]),
        (Norm::instance().channel_axis(-1), vec![2, 70, 70, 3]),
        (Norm::axes(&[0]), vec![9, 5003]),
        (Norm::axes(&[0]), vec![3, 9001]),
        (Norm::axes(&[0, 2, 3]), vec![50, 15, 7, 7]),
        (Norm::axes(&[1, 3, 5]), vec![3, 11, 5, 13, 7, 3]),
    ]
}

/// [`fused`], with every gradient.
pub fn trained(dtype: DType, shape: &[usize]) -> Layout {
    fused(dtype, shape).dsum(dtype, shape).dx(dtype).dscale(dtype).dbias(DType::F32)
}

/// A layout with every elementwise tensor, and the statistics.
pub fn fused(dtype: DType, shape: &[usize]) -> Layout {
    let mut per_sample = vec![1; shape.len()];
    per_sample[..2].copy_from_slice(&shape[..2]);
    let per_column: Vec<_> = [1, shape[shape.len() - 1]].into();
    let layout = Layout::new(dtype, shape).scale(dtype, &per_column).bias(DType::F32, &per_sample);
    layout.residual(dtype, shape).sum(dtype).mean().rstd()
}
