//! Another model's predictions as a batch's targets, for distillation.

use std::any::Any;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use kernels::{Divergence, Kernels, LogProbs, Logits};
use lora::Adapter;

use crate::table::chunks;
use crate::{Model, Tokens};

/// A teacher's distribution for each of a batch's predictions. It is held as the teacher's last states and its
/// head, on the teacher's device, and so takes no room for logits.
///
/// A token's log-probability is minus the KL divergence from certainty in that token. In the same way, what a model
/// gives as a soft target's log-probability is minus its divergence from that target.
#[derive(Debug, Clone)]
pub struct SoftTargets {
    /// The [`Logits`] of some backend.
    teacher: Arc<dyn Any + Send + Sync>,
    /// How a student is compared with them.
    pub divergence: Divergence,
}

impl PartialEq for SoftTargets {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.teacher, &other.teacher) && self.divergence == other.divergence
    }
}

impl<B: Kernels> Model<B> {
    /// What this model predicts at the batch's rows, for [`Tokens::with_soft_targets`].
    pub fn soft_targets(&self, tokens: &Tokens, adapter: Option<&Adapter<B>>) -> SoftTargets {
        let pass = self.pass(tokens, adapter, None);
        let (teacher, _) = self.head_operands(self.hidden(tokens, &pass), (tokens, &pass));
        SoftTargets { teacher: Arc::new(teacher), divergence: Divergence::FORWARD_KL }
    }
}

impl SoftTargets {
    fn teacher<B: Kernels>(&self) -> &Logits<B> {
        self.teacher.downcast_ref().expect("the teacher is on the student's backend")
    }

    /// Minus each row's divergence. No token is its target, so `best` is the same.
    pub(crate) fn log_probs<B: Kernels>(&self, student: &Logits<B>, wants_gradient: bool) -> LogProbs<B> {
        let found =
            B::divergence(student, self.teacher(), self.divergence, wants_gradient.then_some(&[][..]));
        let values = -found.values;
        LogProbs { best: values.clone(), values, d_hidden: found.d_hidden.map(Tensor::neg) }
    }

    /// For each of `tokens`, the sum of `inputs`, each times its log-probability's gradient for that token's logit.
    pub(crate) fn row_gradients<B: Kernels>(
        &self,
        student: &Logits<B>,
        tokens: &[u32],
        inputs: Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        let [count, width] = inputs.dims();
        let zeros = Tensor::zeros([tokens.len(), width], (&inputs.device(), DType::F32));
        chunks(count, tokens.len()).fold(zeros, |sum, chunk| {
            let rows = |all: &Tensor<B, 2>| all.clone().narrow(0, chunk.start, chunk.len());
            let [own, other] =
                [student, self.teacher()].map(|all| Logits { hidden: rows(&all.hidden), ..all.clone() });
            let d_logits = B::divergence(&own, &other, self.divergence, Some(tokens)).d_logits;
            sum - B::multiply(d_logits.expect("tokens were named").transpose(), rows(&inputs))
        })
    }
}
