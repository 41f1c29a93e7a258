//! The benchmark's cases as operations.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use mvn_codegen::{Gpu, Problem, Trial};
use mvn_runtime::{Activation, DType, Formula, Layout, Norm, Step};

use crate::draw;

#[derive(Clone, Default, serde::Deserialize, serde::Serialize)]
#[serde(default)]
pub struct Case {
    pub name: String,
    pub group: String,
    pub op: String,
    pub dtype: String,
    pub shape: Vec<usize>,
    pub layout: Option<String>,
    pub groups: Option<usize>,
    pub axes: Option<Vec<isize>>,
    pub activation: Option<String>,
    pub fusion: Option<String>,
    pub backward: bool,
    pub batch_invariant: bool,
    /// Whether it runs on the kernels that Python gets, which take tokens and pixels as arguments.
    pub opened: bool,
    /// It takes the place of `op`. With groups, its channels are the last axis, unless the layout is `nchw`.
    pub formula: Option<String>,
    /// Those of the formula's inputs that are not dense, or not of the case's type and shape.
    pub inputs: BTreeMap<String, Input>,
    /// The formula's inputs and outputs that have a gradient. With any, the case is the backward step.
    pub gradients: Vec<String>,
}

#[derive(Clone, Default, serde::Deserialize, serde::Serialize)]
pub struct Input {
    pub dtype: Option<String>,
    pub shape: Option<Vec<usize>>,
    pub strides: Option<Vec<usize>>,
}

#[derive(clap::Args)]
pub struct Selection {
    /// Cases in the format of bench/suite.json or bench/formulas.json.
    #[arg(required_unless_present = "drawn")]
    suite: Option<PathBuf>,
    /// Names of cases or groups; all by default.
    only: Vec<String>,
    /// Also this many cases that are drawn at random.
    #[arg(long)]
    drawn: Option<u64>,
    /// The seed of the first of them. Each next case has the next seed.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Turns batch-invariant mode on in every case.
    #[arg(long)]
    batch_invariant: bool,
    /// Runs the suite's cases on the kernels that Python gets, which take tokens and pixels as arguments.
    #[arg(long)]
    opened: bool,
}

impl Selection {
    pub fn load(&self) -> Result<Vec<Case>> {
        let (Self { suite, only, seed, .. }, mut cases) = (self, Vec::<Case>::new());
        if let Some(suite) = suite {
            let text = std::fs::read_to_string(suite).with_context(|| format!("cannot read {}", suite.display()))?;
            cases = serde_json::from_str(&text)?;
            cases.iter_mut().for_each(|case| case.opened |= self.opened);
        }
        cases.extend((0..self.drawn.unwrap_or(0)).map(|number| draw::case(seed + number)));
        cases.retain(|case| only.is_empty() || only.contains(&case.name) || only.contains(&case.group));
        cases.iter_mut().for_each(|case| case.batch_invariant |= self.batch_invariant);
        Ok(cases)
    }
}

impl Case {
    /// LayerNorm or RMSNorm.
    pub fn rows(op: &str, dtype: DType, count: usize, len: usize) -> Self {
        let (name, group) = (format!("{op}-{dtype}-{count}x{len}"), "rows".to_owned());
        Self { name, group, op: op.to_owned(), dtype: dtype.to_string(), shape: vec![count, len], ..Self::default() }
    }

    /// GroupNorm with 32 groups, and then SiLU.
    pub fn groups(dtype: DType, shape @ [n, c, h, w]: [usize; 4], layout: &str) -> Self {
        Self {
            name: format!("{layout}-{dtype}-{n}x{c}x{h}x{w}"),
            group: layout.to_owned(),
            op: "group".to_owned(),
            dtype: dtype.to_string(),
            shape: shape.to_vec(),
            layout: Some(layout.to_owned()),
            groups: Some(32),
            activation: Some(Activation::Silu.to_string()),
            ..Self::default()
        }
    }

    /// The size of x.
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.parse().map_or(0, DType::bytes)) as u64
    }

    /// The size of a set of x, if its elements are adjacent.
    pub fn contiguous_set_bytes(&self) -> Option<u64> {
        let is_contiguous = self.axes.is_none() && self.layout.as_deref() != Some("nhwc");
        let sets =
            self.groups.map_or(self.shape[..self.shape.len() - 1].iter().product(), |groups| self.shape[0] * groups);
        is_contiguous.then(|| self.bytes() / sets as u64)
    }

    pub fn is_drawn(&self) -> bool {
        self.name.starts_with(draw::PREFIX)
    }

    /// Whether the data stays in L2 between calls, as it does in a model that decodes.
    pub fn is_hot(&self) -> bool {
        self.group == "decode"
    }

    pub fn problem(&self) -> Result<Problem> {
        let (norm, layout) = self.operation()?;
        Ok(norm.problem(&layout)?)
    }

    pub fn trial(&self, gpu: &Gpu) -> Result<Trial> {
        Trial::new(&self.problem()?, gpu, self.opened).with_context(|| format!("{} has no work", self.name))
    }

    pub fn operation(&self) -> Result<(Norm, Layout)> {
        let (norm, layout) = self.formula()?.map_or_else(|| self.spelled(), |formula| self.written(&formula))?;
        Ok((norm.batch_invariant(self.batch_invariant), layout))
    }

    pub fn formula(&self) -> Result<Option<Formula>> {
        Ok(self.formula.as_deref().map(str::parse).transpose()?)
    }

    fn written(&self, formula: &Formula) -> Result<(Norm, Layout)> {
        let mut layout = Layout::default();
        for name in &self.gradients {
            let dtype = self.inputs.get(name).and_then(|input| input.dtype.as_ref());
            layout = layout.saved().gradient(name, dtype.unwrap_or(&self.dtype).parse()?);
        }
        for name in formula.inputs() {
            let Input { dtype, shape, strides } = self.inputs.get(name).cloned().unwrap_or_default();
            layout = layout.input(
                name,
                dtype.as_ref().unwrap_or(&self.dtype).parse()?,
                shape.as_ref().unwrap_or(&self.shape),
            );
            layout = strides.iter().fold(layout, |layout, strides| layout.strides_of(name, strides));
        }
        let axes = || Norm::axes(self.axes.as_deref().unwrap_or(&[-1]));
        let channel_axis = if self.layout.as_deref() == Some("nchw") { 1 } else { -1 };
        let norm =
            self.groups.map_or_else(axes, |groups| Norm::group(groups).channel_axis(channel_axis)).formula(formula);
        Ok((norm.step(if self.gradients.is_empty() { Step::Normalize } else { Step::Backward }), layout))
    }

    fn spelled(&self) -> Result<(Norm, Layout)> {
        let (dtype, mut shape): (DType, _) = (self.dtype.parse()?, self.shape.clone());
        let channels_last = self.layout.as_deref() == Some("nhwc");
        if channels_last {
            shape[1..].rotate_left(1);
        }
        let last = shape[shape.len() - 1];
        let (norm, mut weights) = match self.op.as_str() {
            "layer" => (Norm::layer(), vec![last]),
            "rms" => (Norm::rms(), vec![last]),
            "group" => {
                let norm = Norm::group(self.groups.context("a group case needs groups")?);
                (norm.channel_axis(if channels_last { -1 } else { 1 }), vec![self.shape[1]])
            }
            "axes" => (Norm::axes(self.axes.as_deref().context("an axes case needs axes")?), vec![]),
            other => bail!("there is no op `{other}`"),
        };
        let activation = self.activation.as_deref().map(str::parse::<Activation>).transpose()?;
        let mut norm = norm.activation(activation);
        let mut layout = Layout::new(dtype, &shape);
        match self.fusion.as_deref() {
            None => {}
            Some("residual") => layout = layout.residual(dtype, &shape).sum(dtype),
            Some("fp8") => layout = layout.y(DType::F8E4M3).out_scale(),
            Some("modulate") => (norm, weights) = (norm.scale_offset(1.0), vec![shape[0], 1, last]),
            Some(other) => bail!("there is no fusion `{other}`"),
        }
        if !weights.is_empty() {
            layout = layout.scale(dtype, &weights);
            if self.op != "rms" {
                layout = layout.bias(dtype, &weights);
            }
        }
        if self.backward {
            (norm, layout) = (norm.step(Step::Backward), layout.dx(dtype));
            if !weights.is_empty() {
                layout = if self.op == "rms" { layout.dscale(dtype) } else { layout.dscale(dtype).dbias(dtype) };
            }
        }
        Ok((norm, layout))
    }
}
