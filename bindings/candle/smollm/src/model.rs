//! A Llama decoder in which each residual addition and the RMSNorm after it are one formula.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::kv_cache::ConcatKvCache;
use candle_nn::{Embedding, Linear, VarBuilder, embedding, linear_no_bias, ops, rotary_emb};
use candle_transformers::models::llama::Config;
use mvn_candle::Formula;

pub struct Model {
    embedding: Embedding,
    blocks: Vec<Block>,
    last_weight: Tensor,
    head: Linear,
    norm: Formula,
    add_norm: Formula,
    /// The angle that each pair of a head's values turns by from one position to the next.
    frequencies: Tensor,
}

struct Block {
    attention_weight: Tensor,
    attention: Attention,
    mlp_weight: Tensor,
    mlp: Mlp,
}

impl Model {
    pub fn load(config: &Config, vb: &VarBuilder) -> Result<Self> {
        let (width, decoder) = (config.hidden_size, vb.pp("model"));
        let block = |number| {
            let vb = decoder.pp("layers").pp(number);
            Ok(Block {
                attention_weight: vb.get(width, "input_layernorm.weight")?,
                attention: Attention::load(config, &vb.pp("self_attn"))?,
                mlp_weight: vb.get(width, "post_attention_layernorm.weight")?,
                mlp: Mlp::load(config, &vb.pp("mlp"))?,
            })
        };
        let embedding = embedding(config.vocab_size, width, decoder.pp("embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => Linear::new(embedding.embeddings().clone(), None),
            false => linear_no_bias(width, config.vocab_size, vb.pp("lm_head"))?,
        };
        let pairs = width / config.num_attention_heads / 2;
        let frequencies = (0..pairs).map(|pair| config.rope_theta.powf(-(pair as f32) / pairs as f32));
        Ok(Self {
            embedding,
            blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            last_weight: decoder.get(width, "norm.weight")?,
            head,
            norm: Formula::new("y = rms(h) * weight")?.with_eps(config.rms_norm_eps),
            add_norm: Formula::new("sum = h + x; y = rms(sum) * weight")?.with_eps(config.rms_norm_eps),
            frequencies: Tensor::from_iter(frequencies, vb.device())?,
        })
    }

    /// The logits of the token after `tokens`, which are [1, T] and follow the `seen` tokens of earlier calls.
    pub fn forward(&mut self, tokens: &Tensor, seen: usize) -> Result<Tensor> {
        let positions = Positions::new(seen, tokens.dim(1)?, &self.frequencies, tokens.device())?;
        // A block's result is not added to the residual stream h at once, but by the next norm.
        let (mut h, mut pending) = (self.embedding.forward(tokens)?, None);
        let mut normalize = |x: Option<Tensor>, weight: &Tensor| -> Result<Tensor> {
            let Some(x) = x else { return self.norm.evaluate(&[("h", &h), ("weight", weight)]).map(|[y]| y) };
            let [sum, y] = self.add_norm.evaluate(&[("h", &h), ("x", &x), ("weight", weight)])?;
            h = sum;
            Ok(y)
        };
        for block in &mut self.blocks {
            let attended = block.attention.forward(&normalize(pending, &block.attention_weight)?, &positions)?;
            pending = Some(block.mlp.forward(&normalize(Some(attended), &block.mlp_weight)?)?);
        }
        let last = normalize(pending, &self.last_weight)?.get_on_dim(1, tokens.dim(1)? - 1)?;
        self.head.forward(&last.contiguous()?)
    }
}

/// What attention needs to know of where a call's tokens stand.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// −∞ where a token would see a later one, and otherwise 0.
    mask: Tensor,
}

impl Positions {
    fn new(seen: usize, new: usize, frequencies: &Tensor, device: &Device) -> Result<Self> {
        let all = Tensor::arange(0, (seen + new) as u32, device)?.to_dtype(DType::F32)?;
        let own = all.narrow(0, seen, new)?.unsqueeze(1)?;
        let angles = own.broadcast_mul(frequencies)?;
        let mask = all.broadcast_le(&own)?.to_dtype(DType::F32)?.log()?;
        Ok(Self { cos: angles.cos()?, sin: angles.sin()?, mask })
    }
}

struct Attention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    head_width: usize,
    cache: ConcatKvCache,
}

impl Attention {
    fn load(config: &Config, vb: &VarBuilder) -> Result<Self> {
        let (width, head_width) = (config.hidden_size, config.hidden_size / config.num_attention_heads);
        let linear = |name, heads| linear_no_bias(width, heads * head_width, vb.pp(name));
        Ok(Self {
            query: linear("q_proj", config.num_attention_heads)?,
            key: linear("k_proj", config.num_key_value_heads)?,
            value: linear("v_proj", config.num_key_value_heads)?,
            output: linear("o_proj", config.num_attention_heads)?,
            head_width,
            cache: ConcatKvCache::new(2),
        })
    }

    fn forward(&mut self, x: &Tensor, Positions { cos, sin, mask }: &Positions) -> Result<Tensor> {
        let (tokens, head_width) = (x.dim(1)?, self.head_width);
        let heads =
            |linear: &Linear| linear.forward(x)?.reshape((1, tokens, (), head_width))?.transpose(1, 2)?.contiguous();
        let rotated = |linear| rotary_emb::rope(&heads(linear)?, cos, sin);
        let (keys, values) = self.cache.append(&rotated(&self.key)?, &heads(&self.value)?)?;

        // The heads of queries that share their keys are taken as one head with more rows.
        let queries = rotated(&self.query)?.reshape((1, keys.dim(1)?, (), head_width))?;
        let scores = (queries.matmul(&keys.t()?)? / (head_width as f64).sqrt())?;
        let masked = scores.reshape(((), tokens, scores.dim(D::Minus1)?))?.broadcast_add(mask)?;
        let mixed = ops::softmax_last_dim(&masked)?.reshape(scores.shape())?.matmul(&values)?;
        self.output.forward(&mixed.reshape((1, (), tokens, head_width))?.transpose(1, 2)?.reshape(x.shape())?)
    }
}

struct Mlp {
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Mlp {
    fn load(config: &Config, vb: &VarBuilder) -> Result<Self> {
        let (narrow, wide) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            gate: linear_no_bias(narrow, wide, vb.pp("gate_proj"))?,
            up: linear_no_bias(narrow, wide, vb.pp("up_proj"))?,
            down: linear_no_bias(wide, narrow, vb.pp("down_proj"))?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down.forward(&(self.gate.forward(x)?.silu()? * self.up.forward(x)?)?)
    }
}
