//! The buffers and numbers of one call.

use mvn_codegen::{DType, PerRole, Role};

use crate::{Buffer, Element, Input, Output};

/// The arguments of one call. They are checked against the layout before anything is written.
#[derive(Debug)]
#[must_use]
pub struct Args<B> {
    /// A buffer used in place stands under the output's role alone.
    pub(crate) tensors: PerRole<Option<(DType, B)>>,
    /// True under an input that is read from its output's buffer.
    pub(crate) in_place: PerRole<bool>,
    /// A bit for each role that has been set, which saves a launch from looking at all of them.
    given: u32,
    pub(crate) epsilon: Option<f32>,
    pub(crate) alpha: Option<f32>,
    pub(crate) batch: Option<usize>,
    pub(crate) len: Option<usize>,
}

impl<B: Buffer> Default for Args<B> {
    #[inline]
    fn default() -> Self {
        let (tensors, in_place) = Default::default();
        Self { tensors, in_place, given: 0, epsilon: None, alpha: None, batch: None, len: None }
    }
}

macro_rules! setters {
    ($trait:ident::$convert:ident: $($method:ident $role:ident),+) => {$(
        #[doc = concat!("Sets [`Role::", stringify!($role), "`].")]
        #[inline]
        pub fn $method<T: $trait<B>>(self, buffer: T) -> Self {
            self.set(Role::$role, T::Element::DTYPE, buffer.$convert())
        }
    )+};
}

impl<B: Buffer> Args<B> {
    /// No buffers yet.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    setters!(Input::into_input: x X, residual Residual, scale Scale, bias Bias, out_scale OutScale);
    setters!(Input::into_input: given_moments GivenMoments, given_mean GivenMean, given_variance GivenVariance);
    setters!(Input::into_input: shards Shards, given_rstd GivenRstd, dy Dy, dsum Dsum);
    setters!(Output::into_output: y Y, sum Sum, mean Mean, rstd Rstd, row_scale RowScale, moments Moments);
    setters!(Output::into_output: dx Dx, dscale Dscale, dbias Dbias, workspace Workspace);

    /// Reads x from this buffer and writes y over it.
    #[inline]
    pub fn x_in_place<T: Output<B>>(self, buffer: T) -> Self {
        self.set_in_place(Role::X, T::Element::DTYPE, buffer.into_output())
    }

    /// Reads the residual from this buffer and writes the sum over it.
    #[inline]
    pub fn residual_in_place<T: Output<B>>(self, buffer: T) -> Self {
        self.set_in_place(Role::Residual, T::Element::DTYPE, buffer.into_output())
    }

    /// Sets an input whose type is known only at run time.
    #[inline]
    pub fn input_bytes(self, role: Role, dtype: DType, bytes: impl Input<B, Element = u8>) -> Self {
        self.set(role, dtype, bytes.into_input())
    }

    /// Sets an output whose type is known only at run time. Under x or residual, it is used in place.
    #[inline]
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

    #[inline]
    fn set(mut self, role: Role, dtype: DType, buffer: B) -> Self {
        self.tensors[role] = Some((dtype, buffer));
        self.in_place[role] = false;
        self.given |= 1 << role as u32;
        self
    }

    #[inline]
    fn set_in_place(mut self, role: Role, dtype: DType, buffer: B) -> Self {
        let output = role.in_place_output();
        self.tensors[role] = None;
        self.in_place[role] = output.is_some();
        self.tensors[output.unwrap_or(role)] = Some((dtype, buffer));
        self.given |= 1 << role as u32 | 1 << output.unwrap_or(role) as u32;
        self
    }

    /// The roles that have been set.
    #[inline]
    pub(crate) fn roles(&self) -> impl Iterator<Item = Role> + use<B> {
        let rest = |&bits: &u32| Some(bits & (bits - 1)).filter(|&rest| rest != 0);
        let first = Some(self.given).filter(|&bits| bits != 0);
        std::iter::successors(first, rest).map(|bits| Role::ALL[bits.trailing_zeros() as usize])
    }

    /// The role under which the buffer of `role` stands.
    #[inline]
    pub(crate) fn holder(&self, role: Role) -> Role {
        role.in_place_output().filter(|_| self.in_place[role]).unwrap_or(role)
    }
}
