//! The buffers and numbers of one call.
//!
//! An [`Args`] is large, and each setter moves it. The moves cost nothing if the compiler can take it apart into its
//! fields. For that the setters of roles are inlined, index it by constants only, and let no reference into it escape.

use mvn_codegen::{DType, Formula, Operand, Operands, PerOperand, Role};

use crate::{Buffer, Element, Input, Mask, Output};

/// The arguments of one call. They are checked against the layout before anything is written.
#[derive(Debug)]
#[must_use]
pub struct Args<B> {
    pub(crate) arguments: PerOperand<Argument<B>>,
    /// Those that have been set, which saves a launch from looking at all of them.
    pub(crate) given: Operands,
    pub(crate) names: Names,
    pub(crate) epsilon: Option<f32>,
    pub(crate) alpha: Option<f32>,
    pub(crate) batch: Option<usize>,
    pub(crate) len: Option<usize>,
}

/// How a call names its operands.
#[derive(Debug, Default)]
pub(crate) struct Names {
    /// Without one, they are the roles.
    pub formula: Option<Formula>,
    /// The first name that stood for no operand.
    pub unknown: Option<Box<str>>,
}

// By value, so that no reference escapes.
impl Drop for Names {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn release(_: Option<Formula>, _: Option<Box<str>>) {}
        release(self.formula.take(), self.unknown.take());
    }
}

impl Names {
    /// The operand of this name. If there is none, the name is kept for the error.
    fn look_up(mut self, name: &str) -> (Self, Option<Operand>) {
        let operand = match &self.formula {
            Some(formula) => formula.operand(name),
            None => Role::ALL.iter().find(|role| role.name() == name).map(|&role| role.into()),
        };
        if operand.is_none() {
            self.unknown.get_or_insert_with(|| name.into());
        }
        (self, operand)
    }
}

/// What a call gives for one operand.
#[derive(Debug, Default)]
pub enum Argument<B> {
    /// Nothing.
    #[default]
    Absent,
    /// A buffer, with the type of its elements.
    Tensor(DType, B),
    /// An input by value.
    Scalar(f32),
    /// An input that is read from this output's buffer.
    ReplacedBy(Operand),
}

impl<B: Buffer> Argument<B> {
    /// A buffer to read.
    #[inline]
    pub fn input<T: Input<B>>(buffer: T) -> Self {
        Self::Tensor(T::Element::DTYPE, buffer.into_input())
    }

    /// A buffer to write.
    #[inline]
    pub fn output<T: Output<B>>(buffer: T) -> Self {
        Self::Tensor(T::Element::DTYPE, buffer.into_output())
    }

    /// A buffer to read as u8.
    #[inline]
    pub fn mask(buffer: impl Mask<B>) -> Self {
        Self::Tensor(DType::U8, buffer.into_mask())
    }
}

impl<B: Buffer> Default for Args<B> {
    #[inline]
    fn default() -> Self {
        let (arguments, given) = (PerOperand::from_fn(|_| Argument::Absent), Operands::default());
        Self { arguments, given, names: Names::default(), epsilon: None, alpha: None, batch: None, len: None }
    }
}

macro_rules! setters {
    ($trait:ident::$convert:ident: $($method:ident $role:ident),+) => {$(
        #[doc = concat!("Sets [`Role::", stringify!($role), "`].")]
        #[cfg_attr(not(debug_assertions), inline(always))]
        pub fn $method<T: $trait<B>>(self, buffer: T) -> Self {
            self.set_role(Role::$role, Argument::$convert(buffer))
        }
    )+};
}

impl<B: Buffer> Args<B> {
    /// No buffers yet, for an operation without a formula.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// No buffers yet, for an operation with this formula. Its inputs and outputs go by their names in the text.
    #[inline]
    pub fn of(formula: &Formula) -> Self {
        Self { names: Names { formula: Some(formula.clone()), unknown: None }, ..Self::default() }
    }

    /// Sets the input of this name.
    #[inline]
    pub fn input<T: Input<B>>(self, name: &str, buffer: T) -> Self {
        self.set_named(name, Argument::input(buffer))
    }

    /// Sets an input that the layout has as [`DType::U8`], from `bool` or `u8`.
    #[inline]
    pub fn mask(self, name: &str, buffer: impl Mask<B>) -> Self {
        self.set_named(name, Argument::mask(buffer))
    }

    /// Sets the output of this name.
    #[inline]
    pub fn output<T: Output<B>>(self, name: &str, buffer: T) -> Self {
        self.set_named(name, Argument::output(buffer))
    }

    /// Sets an input that the layout has as a [`scalar`](crate::Layout::scalar).
    #[inline]
    pub fn scalar(self, name: &str, value: f32) -> Self {
        self.set_named(name, Argument::Scalar(value))
    }

    /// Reads `input` from the buffer of `output`, which replaces it. The two have the same type, shape and strides.
    #[inline]
    pub fn in_place(mut self, input: &str, output: &str) -> Self {
        let holder;
        (self.names, holder) = self.names.look_up(output);
        match holder {
            Some(holder) => self.set_named(input, Argument::ReplacedBy(holder)),
            None => self,
        }
    }

    /// Like [`input`](Self::input), for a type that is known only at run time.
    #[inline]
    pub fn input_bytes_of(self, name: &str, dtype: DType, bytes: impl Input<B, Element = u8>) -> Self {
        self.set_named(name, Argument::Tensor(dtype, bytes.into_input()))
    }

    /// Like [`output`](Self::output), for a type that is known only at run time.
    #[inline]
    pub fn output_bytes_of(self, name: &str, dtype: DType, bytes: impl Output<B, Element = u8>) -> Self {
        self.set_named(name, Argument::Tensor(dtype, bytes.into_output()))
    }

    setters!(Input::input: x X, residual Residual, scale Scale, bias Bias, out_scale OutScale);
    setters!(Input::input: given_moments GivenMoments, given_mean GivenMean, given_variance GivenVariance);
    setters!(Input::input: shards Shards, given_rstd GivenRstd, dy Dy, dsum Dsum);
    setters!(Output::output: y Y, sum Sum, mean Mean, rstd Rstd, row_scale RowScale, moments Moments);
    setters!(Output::output: dx Dx, dscale Dscale, dbias Dbias, workspace Workspace);

    /// Reads x from this buffer and writes y over it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn x_in_place<T: Output<B>>(self, buffer: T) -> Self {
        self.set_in_place(Role::X, T::Element::DTYPE, buffer.into_output())
    }

    /// Reads the residual from this buffer and writes the sum over it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn residual_in_place<T: Output<B>>(self, buffer: T) -> Self {
        self.set_in_place(Role::Residual, T::Element::DTYPE, buffer.into_output())
    }

    /// Sets an input whose type is known only at run time.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn input_bytes(self, role: Role, dtype: DType, bytes: impl Input<B, Element = u8>) -> Self {
        self.set_role(role, Argument::Tensor(dtype, bytes.into_input()))
    }

    /// Sets an output whose type is known only at run time. Under x or residual, it is used in place.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn output_bytes(self, role: Role, dtype: DType, bytes: impl Output<B, Element = u8>) -> Self {
        self.set_in_place(role, dtype, bytes.into_output())
    }

    /// ε: finite and not negative; 1e-5 by default.
    #[inline]
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.epsilon = Some(epsilon);
        self
    }

    /// The activation's α: by default its [`default_alpha`](crate::Activation::default_alpha).
    #[inline]
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.alpha = Some(alpha);
        self
    }

    /// The size of axis 0 in this call. By default it is the layout's or, if that is [`ANY`](crate::ANY), what x holds.
    #[inline]
    pub fn batch(mut self, batch: usize) -> Self {
        self.batch = Some(batch);
        self
    }

    /// The size of the other axis that the layout leaves open.
    #[inline]
    pub fn len(mut self, len: usize) -> Self {
        self.len = Some(len);
        self
    }

    /// For the macro, which has looked its names up already.
    #[doc(hidden)]
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn set(mut self, operand: Operand, argument: Argument<B>) -> Self {
        self.arguments[operand] = argument;
        self.given = self.given | operand;
        self
    }

    /// Like [`set`](Self::set), for bindings whose operands are not constants. Each move would copy all the arguments.
    #[doc(hidden)]
    #[inline]
    pub fn put(&mut self, operand: Operand, argument: Argument<B>) {
        self.arguments[operand] = argument;
        self.given = self.given | operand;
    }

    #[inline]
    fn set_named(mut self, name: &str, argument: Argument<B>) -> Self {
        let operand;
        (self.names, operand) = self.names.look_up(name);
        match operand {
            Some(operand) => self.set(operand, argument),
            None => self,
        }
    }

    /// With a formula, a role is only a name.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn set_role(self, role: Role, argument: Argument<B>) -> Self {
        if self.names.formula.is_none() || role == Role::Workspace {
            return self.set(role.into(), argument);
        }
        // This index is not constant, so it goes into a copy.
        let (mut arguments, mut given) = (self.arguments, self.given);
        let (names, operand) = self.names.look_up(role.name());
        if let Some(operand) = operand {
            (arguments[operand], given) = (argument, given | operand);
        }
        Self { arguments, given, names, ..self }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn set_in_place(self, role: Role, dtype: DType, buffer: B) -> Self {
        let Some(output) = role.in_place_output() else { return self.set_role(role, Argument::Tensor(dtype, buffer)) };
        let (mut args, mut holder) = (self.set_role(output, Argument::Tensor(dtype, buffer)), Some(output.into()));
        if args.names.formula.is_some() {
            (args.names, holder) = args.names.look_up(output.name());
        }
        match holder {
            Some(holder) => args.set_role(role, Argument::ReplacedBy(holder)),
            None => args,
        }
    }

    /// The operand under which the buffer of `operand` stands.
    #[inline]
    pub(crate) fn holder(&self, operand: Operand) -> Operand {
        if let Argument::ReplacedBy(output) = self.arguments[operand] { output } else { operand }
    }

    /// The buffer that stands under `operand` itself.
    #[inline]
    pub(crate) fn buffer(&self, operand: impl Into<Operand>) -> Option<&B> {
        if let Argument::Tensor(_, buffer) = &self.arguments[operand] { Some(buffer) } else { None }
    }
}
