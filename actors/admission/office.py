"""A domain's admission actor. It answers at once and never awaits an executor, so is in no knot."""

from typing import TYPE_CHECKING, Any

from unknot.actors.admission.gate import Gate
from unknot.actors.admission.refusals import refusal_error
from unknot.actors.call import DONE, Call
from unknot.actors.cell import Cell, not_an_executor
from unknot.policies.admission.executor import Refused
from unknot.transport.errors import InvalidCall

if TYPE_CHECKING:
    from unknot.actors.core import Core


class AdmissionActor:
    def __init__(self, domain: "Core") -> None:
        self._domain = domain
        self.gates: dict[str, Gate] = {}

    def register(self, gate: Gate) -> None:
        for name in sorted(gate.executor.evictable):
            if name not in gate.handlers.calls:
                raise ValueError(f"evictable: {gate.handlers.explain_missing(gate.address, name)}")
        self.gates[gate.address] = gate

    def remove(self, cell: Cell) -> None:
        self.gates.pop(cell.address, None)

    def has_contract_with(self, proposer: str) -> bool:
        return any(gate.executor.contracts.of(proposer) for gate in self.gates.values())

    def peer_lost(self, proposer: str) -> None:
        for gate in self.gates.values():
            for contract in gate.executor.contracts.of(proposer):
                del gate.executor.contracts.signed[contract]

    def answer(self, call: Call) -> None:
        """Answer one of `Questions`, or raise why not."""
        if not isinstance(call.cell, Gate):
            raise not_an_executor(call.address)
        answer = self._answer(call.cell, call.caller_domain(), call.method, list(call.args))
        call.state = DONE
        if call.reply is not None:
            call.reply.set_result(answer)

    def _answer(self, gate: Gate, proposer: str, question: str, args: list[Any]) -> object:
        executor, now = gate.executor, self._domain.time()
        match question, args:
            case "sign", [holder, method, sla, bound]:
                if method not in gate.handlers.calls:
                    raise InvalidCall(gate.handlers.explain_missing(gate.address, method))
                outcome = executor.sign(proposer, holder, method, sla, bound, now)
                if isinstance(outcome, Refused):
                    raise refusal_error(f"{gate.address}.{method} refused the contract", outcome)
                return outcome
            case "renew", [contract]:
                return executor.renew(proposer, contract, now)
            case "release", [holder]:
                executor.contracts.release(proposer, holder)
                return None
            case "envelope", []:
                return executor.envelope.publish(now)
            case "capacity", []:
                return executor.capacity(proposer, now)
        raise InvalidCall(f"the admission actor of {gate.address} takes no such question")
