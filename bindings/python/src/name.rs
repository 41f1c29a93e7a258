//! What a call knows an array as: one of the options' roles, or a name in a formula's text.

use std::fmt;

use mvn_codegen::Operand;
use mvn_runtime::Role;

#[derive(Clone, Copy)]
pub struct Name<'a> {
    pub text: &'a str,
    pub operand: Operand,
    pub fit: Fit,
    pub access: Access,
}

/// How a tensor's shape relates to the whole shape of its call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fit {
    /// It is broadcast, or is the gradient of an input that is.
    Input,
    /// It is broadcast, and is not taken for a sample where a batch of 1 gives it the whole shape.
    Parameter,
    /// It starts with the same batch.
    Output,
    /// It is dense, and only its length counts.
    Flat,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// An output that the package has just made.
    Fresh,
    /// An output of the caller's, which may be read-only or share memory.
    Given,
}

impl Name<'_> {
    pub fn is_output(self) -> bool {
        self.access != Access::Read
    }
}

impl From<Role> for Name<'_> {
    #[inline]
    fn from(role: Role) -> Self {
        let fit = match role {
            Role::Scale | Role::Bias | Role::Dscale | Role::Dbias => Fit::Parameter,
            _ if !role.is_elementwise() => Fit::Flat,
            _ if role.is_output() => Fit::Output,
            _ => Fit::Input,
        };
        let access = if role.is_output() { Access::Fresh } else { Access::Read };
        Self { text: role.name(), operand: role.into(), fit, access }
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.text)
    }
}
