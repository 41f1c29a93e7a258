use mvn_runtime::mvn_kernel;

mvn_kernel! {
    struct Quoted { formula: "y = norm(x)", dtype: f32 }
    struct NoComma { formula: { y = norm(x) } dtype: f32 }
    struct Empty { formula: {}, dtype: f32 }
    struct Unfinished { formula: { y = norm(x) * }, dtype: f32 }
    struct NoSemicolon { formula: { let n = norm(x) y = n }, dtype: f32 }
    struct Function { formula: { y = sillu(norm(x)) }, dtype: f32 }
    struct Count { formula: { y = norm(x) + max(x, 1, 2) }, dtype: f32 }
    struct Method { formula: { y = norm(x).abs() }, dtype: f32 }
    struct Power { formula: { y = norm(x) ** 2 }, dtype: f32 }
    struct Index { formula: { y = norm(x[0]) }, dtype: f32 }
    struct Number { formula: { y = norm(größe) * 0x10 }, dtype: f32 }
    struct Cast { formula: { y = norm(x) as f64 }, dtype: f32 }
    struct Assigned { formula: { x = norm(x) }, dtype: f32 }
    struct NoReduction { formula: { y = 2 * x }, dtype: f32 }
    struct Distance { formula: { y = rms(x) + rotate(x, 8) }, dtype: f32, len: 24 }
    struct Kept { formula: { y = rms(x) / amax(x, 16) }, axes: 0, dtype: f32, shape: [4, 32] }
    struct Many {
        formula: { y = norm(a + b + c + d + e + f + g + h + i + j + k + l + m + n + o + p + q + r + s + t + u + v + w + x + z) },
        dtype: f32,
    }

    struct Keyword { formula: { y = norm(in) }, dtype: f32 }
    struct Reserved { formula: { y = norm(r#if) }, dtype: f32 }
    struct NoField { formula: { Self = norm(x) }, dtype: f32 }
    struct Epsilon { formula: { y = norm(x) + epsilon }, dtype: f32, len: 8 }
    struct Len { formula: { y = norm(x) / r#len }, dtype: f32 }
}

macro_rules! activated {
    ($name:ident, $value:expr) => {
        mvn_kernel!(struct $name { formula: { y = silu($value) }, dtype: f32 });
    };
}

activated!(Passed, rms(x) * sqrt(w, 2));

fn main() {}
